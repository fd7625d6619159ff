"""What a cell keeps of an attempt beside its result: its log, its heartbeats and its files."""
