"""What stops a report."""


class CannotReport(Exception):
    """The message is for the user: it names the file, and the line where there is one."""


class NoEngineData(CannotReport):
    """The input is sound, but none of it is ours."""
