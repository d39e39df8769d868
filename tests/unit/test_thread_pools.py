"""Whether threads outnumber their cores, and what that costs."""

from pathlib import Path

import pytest

from otel_llm_inference.journal.events import ThreadPoolSeen
from otel_llm_inference.reporter.probes import kernel
from otel_llm_inference.reporter.probes.kernel import Allowance, Scheduled
from otel_llm_inference.reporter.probes.thread_pools import MIN_LOST_SHARE, Worker, crowding_of, lost_share

POD = Path("pod")


def worker(threads, cpus, quota=None, local_ranks=1, is_passive=False):
    pool = ThreadPoolSeen("engine", threads, is_passive, local_ranks)
    return Worker(pool, Allowance(frozenset(cpus), quota and (quota, POD)))


CROWDS = {
    "as many as cores": ([worker(8, range(8))], None),
    "affinity": ([worker(8, range(2))], (8, 1, 2, False)),
    "quota": ([worker(64, range(64), 4.0)], (64, 1, 4, True)),
    "a quota just below the threads": ([worker(4, range(64), 3.5)], None),
    "ranks on the same cores": ([worker(8, range(8))] * 2, (8, 2, 8, False)),
    "ranks on their own cores": ([worker(4, range(4)), worker(4, range(4, 8))], None),
    "those ranks under one quota": ([worker(4, range(4), 4.0), worker(4, range(4, 8), 4.0)], (4, 2, 4, True)),
    "ranks that torchrun started": ([worker(8, range(8), local_ranks=4)], (8, 4, 8, False)),
    "ranks that have no thread to give up": ([worker(1, range(2))] * 4, None),
}


@pytest.mark.parametrize("case", CROWDS)
def test_threads_are_set_against_the_tightest_limit(case):
    workers, expected = CROWDS[case]
    found = crowding_of(workers[0], workers)
    assert (found and found[:4]) == expected


def threads(count, on_cpu, waiting, turns):
    """Seconds and turns of all of them together."""
    return [Scheduled(round(on_cpu * 1e9 / count), round(waiting * 1e9 / count), turns // count)] * count


# The first four are measurements of a small Llama. Each says whether one thread for each core was 15% faster.
COSTS = {
    "32 threads on a core, decoding": (worker(32, [0]), threads(32, 0.42, 1.84, 20850), True),
    "4 threads on a core, in prefill": (worker(4, [0]), threads(4, 1.14, 2.27, 2231), False),
    "2 ranks with 2 threads on 2 cores": (worker(2, [0, 1]), threads(2, 2.59, 2.60, 684), True),
    "2 threads with a quota of 1 core": (worker(2, [0, 1], 1.0), threads(2, 0.60, 0.50, 27), True),
    "threads that are told not to spin": (worker(2, [0, 1], 1.0, is_passive=True), threads(2, 1, 1, 900), False),
    "a pool that sleeps on a busy host": (worker(8, range(8), 2.0), threads(1, 1, 3, 500) + threads(7, 0, 0, 0), False),
}


@pytest.mark.parametrize("case", COSTS)
def test_only_threads_that_get_in_each_others_way_cost(case):
    crowded, spent, is_costly = COSTS[case]
    assert (lost_share(crowded, spent, 0) >= MIN_LOST_SHARE) == is_costly


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 2.5),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu.cfs_quota_us": "50000\n", "cpu.cfs_period_us": "100000\n"}, 0.5),
        ({"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_a_quota_is_read_from_either_version_of_cgroups(tmp_path, files, cores):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert kernel._quota(tmp_path) == cores
