"""Which thread keeps the GIL from an engine's loop, as the watchdog finds when it wants the GIL itself."""

import resource
import sys
import threading
import time

from otel_llm_inference.journal.events import GilHeld
from otel_llm_inference.launch import stack_sampler

# Sleeping is one context switch, and so is a wait for a holder that lets go of its own accord.
FREE_SWITCHES = 2
LONG_WAIT_NS = 15_000_000


class GilWatch:
    """The watchdog's own waits for the GIL, and each Python thread's CPU time, from one look to the next.

    CPU time alone would blame a thread that works without the GIL, and lateness alone a crowded core. A thread that
    wants the GIL wakes once in each switch interval to ask for it, so its voluntary context switches time the wait.
    """

    def __init__(self) -> None:
        self._time = self._switches = 0
        self._on_cpu: dict[int, int] = {}  # by native id

    def look(self, is_asked: bool) -> GilHeld | None:
        """Unless the reporter has asked for stacks, only a long wait beside a scheduler is told."""
        if sys.platform != "linux":
            return None
        since, switches, before = self._time, self._switches, self._on_cpu
        self._time, self._switches = time.monotonic_ns(), resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        own, threads = threading.get_native_id(), {each.native_id or 0: each for each in threading.enumerate()}
        self._on_cpu = {id: _on_cpu(id) for id in threads if id and id != own}
        waited = round((self._switches - switches - FREE_SWITCHES) * sys.getswitchinterval() * 1e9)
        if not since or waited <= 0 or not (is_asked or (stack_sampler.loop_threads and waited >= LONG_WAIT_NS)):
            return None
        used = {id: total - before.get(id, 0) for id, total in self._on_cpu.items()}
        by_loops = sum(used.pop(each.native_id or 0, 0) for each in stack_sampler.working_threads())
        busiest = max(used, key=used.__getitem__, default=None)
        if busiest is None or used[busiest] < max(2 * by_loops, waited / 10):
            return None
        holder = threads[busiest]
        return GilHeld(str(holder.name)[:80], stack_sampler.frames_of(holder), since, min(waited, self._time - since))


def _on_cpu(native_id: int) -> int:
    """The clock's id is made as Linux defines it: `pthread_getcpuclockid` can crash on a thread that has ended."""
    try:
        return time.clock_gettime_ns(~native_id << 3 | 6)
    except (OSError, OverflowError):
        return 0
