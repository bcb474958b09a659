"""Books every second of the process to one use, and sums up its steps in `profile` spans."""
