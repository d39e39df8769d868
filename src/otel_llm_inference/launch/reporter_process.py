"""Keeps a reporter running, as a process outside the engine's process tree, which vLLM kills at shutdown."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from otel_llm_inference.journal.post import Post, Progress
from otel_llm_inference.log import logger

SILENT_CHECKS = 20  # counted in checks and not in seconds, so that a suspended machine is no silence
# The first process leaves at once, so the second is nobody's child. Arguments: folder, post, path.
_PROGRAM = """\
import os, sys
if os.fork(): os._exit(0)
sys.path[:] = sys.argv[3:]
from otel_llm_inference.reporter.process import main
main(*sys.argv[1:3])
"""

_open_posts: set[Post] = set()


class ReporterProcess:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen = Progress()
        self._silent_checks = 0
        self._replacements = 0
        self._next_replacement = 0.0

    def start(self) -> None:
        with self._post() as post:
            if post.take():
                self._spawn(post)

    def check(self) -> None:
        """Any process of the launch may call this. Whichever gets the post starts the replacement."""
        with self._post() as post:
            progress, before = post.read(), self._seen
            self._seen, self._silent_checks = progress, self._silent_checks + 1 if progress == before else 0
            if time.monotonic() >= self._next_replacement and post.take():
                self._replacements += 1
                self._next_replacement = time.monotonic() + min(300, 2**self._replacements)
                if self._replacements <= 3:
                    logger.warning("The reporter has ended, and is replaced. The engine is not affected.")
                self._spawn(post)
            elif self._silent_checks == SILENT_CHECKS and progress.pid and not post.take():
                os.kill(progress.pid, signal.SIGKILL)

    def finish(self, seconds: float) -> None:
        """Wait, briefly, until this process's facts are sent."""
        deadline = time.monotonic() + seconds
        with suppress(OSError):  # the folder is gone once all is sent
            self.start()
            self._wake()
            while time.monotonic() < deadline:
                with self._post() as post:
                    if post.read().launcher_sent or post.take():
                        return
                time.sleep(0.02)

    def _wake(self) -> None:
        """Nobody would be left to replace a stopped reporter, and it holds the engine's stdout open."""
        with self._post() as post:
            if pid := post.read().pid:
                os.kill(pid, signal.SIGCONT)

    @contextmanager
    def _post(self) -> Iterator[Post]:
        _open_posts.add(post := Post.of(self._folder))
        try:
            yield post
        finally:
            _open_posts.discard(post)
            post.close()

    def _spawn(self, post: Post) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("there is no Python interpreter to run it")
        post.note(pid=0)
        self._seen = post.read()
        path = [*filter(None, sys.path), str(Path(__file__).parents[2])]
        # -S keeps sitecustomize, and so the launcher's instrumentation, out of the reporter.
        code = subprocess.call(
            [sys.executable, "-S", "-c", _PROGRAM, str(self._folder), str(post.fd), *path],
            stdin=subprocess.DEVNULL,
            pass_fds=[post.fd],
            start_new_session=True,
        )
        if code:
            raise OSError(f"{sys.executable} exited with status {code}")


def _close_inherited_posts() -> None:
    """A child that kept one would keep the lock, and a dead reporter would pass for alive."""
    while _open_posts:
        _open_posts.pop().close()


os.register_at_fork(after_in_child=_close_inherited_posts)
