"""What the environment says: the settings, the job and rank, and the facts of this process."""
