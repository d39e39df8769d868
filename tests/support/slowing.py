"""A mixed load on a server, and ways to slow an engine down whose cause is known."""

import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from support.launching import wait_until

_V1, _V2 = Path("/sys/fs/cgroup/cpu"), Path("/sys/fs/cgroup")


@contextmanager
def mixed_load(server, clients=8):
    """Most prompts are short, and one in eight is long."""
    is_over = threading.Event()

    def client(number):
        draw = random.Random(number)
        while not is_over.is_set():
            words = draw.randint(800, 3000) if draw.random() < 1 / 8 else draw.randint(5, 200)
            prompt = [draw.randint(3, 900) for _ in range(words)]
            body = {
                "prompt": prompt,
                "max_tokens": draw.randint(20, 150),
                "ignore_eos": True,
                "stream": True,
                "user": f"user-{number}",
            }
            with server.post(f"{number}-{draw.getrandbits(32):x}", body) as reply:
                reply.read()

    threads = [threading.Thread(target=client, args=(number,), daemon=True) for number in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        is_over.set()
    for thread in threads:
        thread.join()


def in_worker(server, kind, steps, ms=0):
    draft, order = server.folder / "order.draft", server.folder / "order.json"
    draft.write_text(json.dumps([kind, steps, ms]))
    draft.rename(order)
    wait_until(lambda: not order.exists(), "the fault to end", 60)


def stop(pid, seconds):
    os.kill(pid, signal.SIGSTOP)
    try:
        time.sleep(seconds)
    finally:
        os.kill(pid, signal.SIGCONT)


def crowd(pid, seconds, rivals=12):
    """Its threads share one core with so many busy loops."""
    allowed = os.sched_getaffinity(pid)
    threads, core = [int(each.name) for each in Path(f"/proc/{pid}/task").iterdir()], {max(allowed)}
    # The kernel may share a core out among sessions first, so each is in its own.
    busy = (
        f"import os, time; os.sched_setaffinity(0, {core}); end = time.time() + {seconds}\nwhile time.time() < end: 0"
    )
    for thread in threads:
        os.sched_setaffinity(thread, core)
    for rival in [subprocess.Popen([sys.executable, "-SIc", busy], start_new_session=True) for _ in range(rivals)]:
        rival.wait()
    for thread in threads:
        os.sched_setaffinity(thread, allowed)


def can_throttle():
    return os.access(_V1 if _V1.exists() else _V2, os.W_OK) and _own_cgroup() is not None


def _own_cgroup():
    for _, controllers, path in (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()):
        if "cpu" in controllers.split(","):
            return _V1 / path.lstrip("/")
        if not controllers and not _V1.exists():
            own = _V2 / path.lstrip("/")
            return own if "cpu" in (own / "cgroup.subtree_control").read_text().split() else None
    return None


def throttle(pid, seconds, share):
    """In a cgroup of its own, below ours, with that share of one core."""
    own = _own_cgroup()
    (group := own / f"otel-llm-inference-{pid}").mkdir()
    try:
        quota = max(1000, round(share * 100_000))
        (group / ("cpu.cfs_quota_us" if _V1.exists() else "cpu.max")).write_text(str(quota))
        (group / "cgroup.procs").write_text(str(pid))
        time.sleep(seconds)
    finally:
        for each in (group / "cgroup.procs").read_text().split():  # it may have started others
            (own / "cgroup.procs").write_text(each)
        group.rmdir()
