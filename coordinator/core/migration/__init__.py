"""Moving a live run to another document. `move.py` is the place to begin reading."""
