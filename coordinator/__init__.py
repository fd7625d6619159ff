"""Decides runs (`core`), makes the decisions durable (`driver`) and checks them again (`audit`)."""
