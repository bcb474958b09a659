"""The CPU and memory of the process."""
