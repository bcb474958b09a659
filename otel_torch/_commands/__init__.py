"""One module for each subcommand of `otel-torch`, and the exit statuses that they share."""

FAILED = 1  # The command ran, and its answer is no: a gate tripped, a check failed, or data was refused.
CANNOT_START = 2  # Bad arguments or unusable input.


class CommandError(Exception):
    """Ends the command with a message that says what to do."""

    def __init__(self, message: str, status: int = CANNOT_START) -> None:
        super().__init__(message)
        self.status = status
