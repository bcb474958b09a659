"""What the GPU does, seen by events that the job's thread records and ours reads later."""
