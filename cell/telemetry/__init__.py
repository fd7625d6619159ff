"""What a cell tells its operators: metrics, traces and logs. None of them holds a payload."""
