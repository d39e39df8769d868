"""A run in phases, each of which is reported on alone, as a window of the one recording or history."""

import time
from contextlib import contextmanager
from datetime import UTC, datetime

GAP_SECONDS = 3  # a window is exact to within two seconds


class Phases(dict):
    """The options of each phase's window, by its name. A program can print this as JSON."""

    @contextmanager
    def of(self, name):
        since = datetime.now(UTC).isoformat()
        yield
        time.sleep(GAP_SECONDS)
        self[name] = ["--since", since, "--until", datetime.now(UTC).isoformat()]
