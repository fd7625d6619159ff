"""One module per node type: its settings, outcomes and pure decisions."""
