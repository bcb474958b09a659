"""The status file: what the process is doing now."""
