"""What stops a report."""


class CannotReport(Exception):
    """The message is for the user: it names the file, and the line where there is one."""


class Fatal(CannotReport):
    """Skipping the file would not help: it is a later release's, or the input is too large."""


class NoEngineData(CannotReport):
    """The input is sound, but none of it is ours."""
