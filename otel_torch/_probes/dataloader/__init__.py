"""Time spent waiting for a DataLoader, and what its workers are doing meanwhile."""
