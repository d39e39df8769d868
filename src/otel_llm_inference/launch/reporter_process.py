"""Starts the reporter as a process outside the engine's process tree, which vLLM kills at shutdown."""

import os
import select
import subprocess
import sys
from pathlib import Path

from otel_llm_inference.sdk_setup import EXIT_SECONDS

# The first process leaves at once, so the second is nobody's child. Arguments: folder, launcher, pipe, path.
_PROGRAM = """\
import os, sys
if os.fork(): os._exit(0)
sys.path[:] = sys.argv[4:]
from otel_llm_inference.reporter.process import main
main(*sys.argv[1:4])
"""


class ReporterProcess:
    def __init__(self, folder: Path) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("there is no Python interpreter to run it")
        self._sent, sent_writer = os.pipe()
        path = [*filter(None, sys.path), str(Path(__file__).parents[2])]
        arguments = [str(folder), str(os.getpid()), str(sent_writer), *path]
        try:
            # -S keeps sitecustomize, and so the launcher's instrumentation, out of the reporter.
            code = subprocess.call(
                [sys.executable, "-S", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[sent_writer],
                start_new_session=True,
            )
            if code:
                raise OSError(f"{sys.executable} exited with status {code}")
        except OSError:
            os.close(self._sent)
            raise
        finally:
            os.close(sent_writer)

    def finish(self) -> None:
        """The reporter closes the pipe once this process's facts are sent, or by dying."""
        waiting = select.poll()
        waiting.register(self._sent)
        waiting.poll(EXIT_SECONDS * 1000)
        os.close(self._sent)
