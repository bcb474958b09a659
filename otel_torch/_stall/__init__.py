"""Finding out that a job is stuck, and why."""
