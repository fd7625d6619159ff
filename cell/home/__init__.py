"""The folder of keys and certificates, and opening, rotating and checking what it names."""
