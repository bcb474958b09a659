"""What cost a job time: pure functions of a `Job`, one module for each family."""
