"""Who waits for a pool's threads and who is blamed, on a clock of the test's own."""

from collections import Counter

from otel_llm_inference.capture.server.thread_pools import Caller, Pool

SECOND = 10**9


def play(size, *moves):
    """A move is a second and a job, which is submitted the first time and ends the second. Its letter is its caller."""
    pool, callers, open_jobs = Pool("tokenizer_wait", size), {}, set()
    for second, job in moves:
        if job in open_jobs:
            pool.ended(job, (1 + second) * SECOND)
        else:
            open_jobs.add(job)
            pool.submitted(job, callers.setdefault(job[0], Caller(job[0])), (1 + second) * SECOND)
    return {
        name: (wait.nanoseconds / SECOND, {id: share / SECOND for id, _, share in wait.holders})
        for name, caller in callers.items()
        for wait in caller.waits()
    }


def test_a_wait_is_shared_by_the_time_that_each_held_a_thread_during_it():
    waits = play(2, (0, "a"), (0, "b"), (1, "c"), (2, "d"), (4, "a"), (8, "b"))
    assert waits == {"c": (3, {"a": 1.5, "b": 1.5}), "d": (6, {"b": 3, "c": 2, "a": 1})}


def test_a_call_does_not_wait_for_its_own_prompts_and_is_one_culprit():
    waits = play(1, (0, "a1"), (0, "a2"), (0, "a3"), (1, "b"), (2, "a1"), (4, "a2"), (6, "a3"))
    assert waits == {"b": (5, {"a": 5})}


def test_a_job_that_is_cancelled_has_waited_and_frees_no_thread():
    waits = play(1, (0, "a"), (1, "b"), (2, "c"), (3, "b"), (7, "a"))
    assert waits == {"b": (2, {"a": 2}), "c": (5, {"a": 5})}


def test_work_leaves_out_the_waits_and_the_other_work_within_it():
    caller = Caller()
    caller.waited("media_wait", 20, 30, Counter())
    assert [caller.claim(10, 50), caller.claim(0, 60)] == [30, 20]
