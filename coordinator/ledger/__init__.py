"""The ledger of all runs: its sequencer, its tiles and its export."""
