"""What stops a report."""


class CannotReport(Exception):
    """An error for the user. Its message names the file, and the line where there is one."""


class Fatal(CannotReport):
    """An error that skipping the file would not mend: it is a later release's, or the input is too large."""


class NoEngineData(CannotReport):
    """The error for input that is sound, but has none of our telemetry."""
