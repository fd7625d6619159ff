"""Python functions as skills. This runs in whichever process hosts them, so it imports little."""
