"""A shell on an engine's host, as `kubectl exec` gives one: the container's variables, and no terminal."""

import json
import subprocess
import time
from datetime import UTC, datetime

from otel_llm_inference.store import contents, folder, segment
from support.launching import PATIENCE_SECONDS, programs_of, wait_until

NOT_SAMPLED = {"OTEL_TRACES_SAMPLER": "always_off"}


def written_at(path):
    """The cap may have removed the file since it was listed."""
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0


class Shell:
    def __init__(self, blackbox, variables=None):
        self.blackbox, self.history = blackbox, blackbox / "history"
        self.variables = {"PATH": str(programs_of(None)), "COLUMNS": "500", "TZ": "UTC", **(variables or {})}
        self.variables["TMPDIR"] = str(blackbox.parent)  # `top` also looks in the default folder
        self.variables["OTEL_LLM_INFERENCE_BLACKBOX_DIR"] = str(blackbox)

    def __call__(self, *arguments, code=0):
        """The finished command. `said` is all that it printed, on one line."""
        done = subprocess.run(
            ["otel-llm-inference", *map(str, arguments)],
            env=self.variables,
            cwd=self.blackbox.parent,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PATIENCE_SECONDS,
        )
        done.said = " ".join((done.stderr + done.stdout).decode(errors="replace").split())
        assert done.returncode == code, done.said
        return done

    def json(self, command, *arguments):
        return json.loads(self(command, "--json", *arguments).stdout)

    def catch_up(self):
        """Waits until a running reporter has written what it knows."""
        asked = time.time() + 0.5
        wait_until(lambda: any(written_at(path) > asked for path, *_ in self.segments), "the next write")

    @property
    def segments(self):
        """Each with its launch and its number."""
        return folder.segments_in(self.history) if self.history.exists() else []

    def kept(self):
        """How many requests are on the disk. It is cheap, for a test to wait on."""
        try:
            return sum(each.request_count for path, *_ in self.segments for each in segment.places(path))
        except contents.Damaged:  # the file is only just being made
            return 0


def now(seconds=None):
    return datetime.fromtimestamp(seconds or time.time(), UTC).isoformat()


def ids(report, field="id"):
    return sorted(each[field] for each in report["requests"])


def findings(report):
    return {each["name"]: each for each in report["findings"]}


def unpacked(path):
    """All the bytes of a file in a history, and all that they are compressed from."""
    chunks = segment.chunks(path, [each.row for each in segment.places(path)])
    parts = [part for each in chunks for part in (each.requests, each.incidents, each.metrics) if part]
    return path.read_bytes() + repr([segment.preambles(path), *(contents.unpack(it, list) for it in parts)]).encode()
