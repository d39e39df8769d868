"""Samples what a thread waits for while it starts an engine, and at which line.

The kernel says how long it ran and how long it lacked a CPU. For the rest of the time it was blocked, and its stack
and state say on what. The sampler's thread lives only as long as the call that it watches.
"""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from otel_llm_inference.launch import stack_sampler
from otel_llm_inference.patching import call_stack, import_clock
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.schema import waits

SAMPLE_SECONDS = 0.1
MAX_FRAMES = 40  # An HTTP client alone is twenty deep.
MAX_PLACES = 256
MAX_HELPERS = 16
_Frames = Sequence[tuple[str, int, str]]  # file, line and function, the innermost last

_HUB = re.compile(r"(huggingface_hub|hf_xet|modelscope)/")
_DOWNLOADS = frozenset({"http_get", "xet_get", "_download_to_tmp_and_move", "http_get_model_file", "WeakFileLock"})
_CLIENTS = r"httpx\d?|httpcore\d?|urllib3?|http|requests|aiohttp|botocore|boto3|s3transfer|grpc|runai_model_streamer"
_NETWORK = re.compile(rf"(socket|ssl)\.py|({_CLIENTS})/")
_PEERS = re.compile(
    r"(zmq|ray)/|multiprocessing/(connection|queues|synchronize|popen)|.*/shm_broadcast\.py"
    r"|torch/distributed/(distributed_c10d|rendezvous)\.py"
)
_SUBPROCESS = re.compile(r"subprocess\.py|torch/_inductor/(async_compile|compile_worker)")
_THREAD_WAITS = re.compile(r"(threading|queue)\.py|concurrent/")
# A line in one of these is the same for every caller, so the caller's line is the one to name.
_PLUMBING = re.compile(rf"<|({_CLIENTS}|huggingface_hub|hf_xet|modelscope|zmq|tqdm|filelock|wrapt)/")
_STORAGE_CHANNELS = re.compile(rb"fuse|request_wait_answer|nfs|rpc_wait|p9_|ceph|cifs")  # these sleep interruptibly
_SOCKET_CHANNELS = re.compile(rb"tcp_|inet_|sk_wait")

_local = threading.local()


class _Reading(NamedTuple):
    """A thread's totals, in nanoseconds, and its state."""

    time: int
    on_cpu: int
    waiting_for_cpu: int
    others_on_cpu: int  # the process's other threads
    bytes_read: int  # from storage, by any of its threads
    state: bytes
    channel: bytes  # the kernel function in which it sleeps


def _proc(path: str) -> bytes:
    with suppress(OSError), open(f"/proc/self/{path}", "rb", buffering=0) as file:
        return file.read(1024)
    return b""


def _state_of(native_id: int | None) -> bytes:
    return _proc(f"task/{native_id}/stat").rpartition(b") ")[2][:1]


def _read(native_id: int) -> _Reading | None:
    """None where the kernel does not say how long another thread has run."""
    now, (on_cpu, waiting) = time.monotonic_ns(), import_clock.times_of(native_id)
    if on_cpu is None or waiting is None:
        return None
    read = re.search(rb"^read_bytes: (\d+)", _proc("io"), re.MULTILINE)
    state, channel = _state_of(native_id), _proc(f"task/{native_id}/wchan")
    return _Reading(now, on_cpu, waiting, time.process_time_ns() - on_cpu, int(read[1]) if read else 0, state, channel)


def _is_in(pattern: re.Pattern[str], frames: _Frames) -> bool:
    """Only the frames inside the innermost import count: importing a client is no use of it."""
    for file, _, function in reversed(frames):
        if function == "<module>" or file.startswith("<frozen importlib"):
            break
        if pattern.match(file):
            return True
    return False


def _network_kind(frames: _Frames) -> str | None:
    """A hub's client also sleeps between its retries, and waits for another process's download."""
    if _is_in(_HUB, frames):
        return waits.HUB_DOWNLOAD if any(name in _DOWNLOADS for *_, name in frames) else waits.HUB_REQUEST
    return waits.NETWORK if _is_in(_NETWORK, frames) else None


def _kind_of_helpers() -> str | None:
    """What the threads of a pool wait for. Downloads and checkpoints' shards are often handed to one."""
    kinds = set()
    for thread in threading.enumerate()[-MAX_HELPERS:]:
        frames = stack_sampler.frames_of(thread, MAX_FRAMES)
        if any(file.startswith("concurrent/") and name == "_WorkItem.run" for file, _, name in frames):
            kinds.add(waits.DISK if _state_of(thread.native_id) == b"D" else _network_kind(frames))
    return next(
        (each for each in (waits.HUB_DOWNLOAD, waits.HUB_REQUEST, waits.NETWORK, waits.DISK) if each in kinds), None
    )


def _blocked_on(frames: _Frames, before: _Reading, now: _Reading, blocked: int) -> str:
    if now.state == b"D" or _STORAGE_CHANNELS.search(now.channel):
        return waits.DISK
    if _is_in(_THREAD_WAITS, frames[-1:]) and (kind := _kind_of_helpers()):
        return kind
    if kind := _network_kind(frames):
        return kind
    if _is_in(_SUBPROCESS, frames):
        return waits.SUBPROCESS
    if _SOCKET_CHANNELS.search(now.channel):
        return waits.NETWORK
    # A thread that faults pages in with the GIL held is never caught in the act, since a sample needs the GIL.
    if now.bytes_read > before.bytes_read:
        return waits.DISK
    return waits.CPU if now.others_on_cpu - before.others_on_cpu > blocked / 2 else waits.OTHER


def _place(frames: _Frames) -> str:
    for file, line, function in reversed(frames):
        if not call_stack.is_standard(file) and not _PLUMBING.match(file):
            return f"{function} ({file}:{line})"
    return ""


class _Sampler:
    """The thread that samples another, and adds what it finds to the innermost of that one's open calls."""

    def __init__(self) -> None:
        self.calls: list[defaultdict[tuple[str, str], float]] = []
        self._watched, self._native_id = threading.current_thread(), threading.get_native_id()
        self._last = _read(self._native_id)
        self._blocked = 0  # and not yet given a kind
        self._is_done = threading.Event()
        self._thread = threading.Thread(target=self._run, name="otel-llm-inference start-up sampler", daemon=True)

    def start(self) -> None:
        if self._last is not None:
            with suppress(RuntimeError):  # out of threads
                self._thread.start()

    def stop(self) -> None:
        self._is_done.set()
        if self._thread.is_alive():
            self._thread.join(SAMPLE_SECONDS)

    def _run(self) -> None:
        try:
            while not self._is_done.wait(SAMPLE_SECONDS):
                with suppress(RuntimeError):  # a thread began or ended meanwhile
                    self._sample()
        except Exception as error:
            guard("startup.waits").failed(error)

    def _sample(self) -> None:
        calls, frames = self.calls[-1:], stack_sampler.frames_of(self._watched, MAX_FRAMES)
        before, now = self._last, _read(self._native_id)
        if before is None or now is None or not calls:
            return
        self._last = now
        on_cpu, waiting = now.on_cpu - before.on_cpu, now.waiting_for_cpu - before.waiting_for_cpu
        self._blocked += now.time - before.time - on_cpu - waiting
        spent = [(waits.CPU, on_cpu), (waits.CPU_WAIT, waiting)]
        # The kernel counts a wait for a CPU only when it ends, so a thread that is ready may not have been blocked.
        if self._blocked > 0 and (now.state != b"R" or now.bytes_read > before.bytes_read):
            spent.append((_blocked_on(frames, before, now, self._blocked), self._blocked))
            self._blocked = 0
        is_with_peer = _is_in(_PEERS, frames[-3:])  # Some of those waits spin.
        [seconds], place = calls, _place(frames)
        for kind, nanoseconds in spent:
            key = waits.PEER if is_with_peer else kind, place
            seconds[key if key in seconds or len(seconds) < MAX_PLACES else (key[0], "")] += nanoseconds / 1e9


@contextmanager
def sampled(found: dict[tuple[str, str], float]) -> Iterator[None]:
    """Fills `found` with the seconds of the block, by kind and line, apart from those of any such block inside it."""
    if is_outermost := (sampler := getattr(_local, "sampler", None)) is None:
        sampler = _local.sampler = _Sampler()
        sampler.start()
    seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
    sampler.calls.append(seconds)
    try:
        yield
    finally:
        sampler.calls.pop()
        if is_outermost:
            _local.sampler = None
            sampler.stop()
        found.update(seconds.copy())


os.register_at_fork(after_in_child=lambda: vars(_local).clear())
