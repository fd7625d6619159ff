"""The client contract as types: requests, answers, errors, the table of operations, and the client."""
