"""What stops a run before its command starts."""

# As a shell has them.
NOT_EXECUTABLE = 126
NOT_FOUND = 127


class CannotRun(Exception):
    """The message is for the user, and says what to change."""

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(message)
        self.exit_code = exit_code
