"""Each finding, from the least data that shows it."""

import pytest

from otel_llm_inference.report.finding_names import NAMES
from unit.report.reporting import data, point, report, request, span, words, write

LATE = {"stage": "serving", "compile.kind": "dynamo", "code.function.name": "forward", "step.number": 7}
MISS = {"compile.miss.dimension": "x.shape[1]", "compile.miss.size": 3, "compile.miss.warmed_sizes": [2, 4]}
STUCK = {"stall.kind": "step", "step.number": 9, "request.ids": ["a", "b"], "stall.recovered": False}
STACKS = """Process 5 (rank 0)
 Thread 0
  File "/app/serve.py", line 8 in main
  File "threading.py", line 3 in wait
 Thread 1
  File "vllm/worker.py", line 84 in execute_model
  File "torch/distributed/c10d.py", line 20 in all_reduce
Process 6 (rank 1, returned)
 Thread 0
  File "vllm/shm.py", line 9 in dequeue"""
READY = span("startup", -50, 0)
BROKEN = span("startup", 0, 8, {"error.type": "MemoryError"})
UNFINISHED = span("compile", 0, 9, LATE)
RETAINED = {"request.id": "a", "kv_cache.blocks": 12, "kv_cache.retained.released": False}
QUEUED = span("request", 0, 10, {"request.id": "a"})
DECODE = {"bucket.family": "decode"}

CASES = {
    "slow-step": (
        [span("step", at, at + length, {"step.number": at}) for at, length in enumerate([0.25, 0.25, 6], 1)],
        ["1 decode step took up to 6.0 s", "the usual one takes 250 ms", "Step 3 took"],
    ),
    "queueing": (
        [QUEUED, span("request.queue", 0, 8, parent=QUEUED)],
        ["Requests spent 80% of their time queued", "8.0 s, for a"],
    ),
    "late-compile on two ranks": (
        [span("compile", rank, 10 + rank, LATE | {"rank": rank, "request.ids": ["a", "b"]}) for rank in (0, 1)],
        ["2 compiles after warm-up stalled 2 requests for 11.0 s", "Each of 2 ranks"],
    ),
    "late-compile of a dimension that equals the batch size by chance": (
        [span("compile", 0, 1, LATE | MISS | {"batch.size": 3, "compile.preemptions.steps_ago": 1})],
        ["x.shape[1]=3 was not warmed (warmed: 2, 4); it came one step after a preemption.", "pad up"],
    ),
    "late-compile of warmed sizes in a new combination": (
        [span("compile", 0, 1, LATE | MISS | {"compile.miss.size": 4, "compile.nearest": ["(2, 2)"]})],
        ["never ran forward with this combination of sizes"],
    ),
    "late-compile caused by padding": (
        [
            span(
                "compile",
                0,
                1,
                LATE
                | {
                    "batch.size": 243,
                    "batch.padded_size": 256,
                    "batch.padding_blocks": 130,
                    "batch.block_references": 2560,
                },
            )
        ],
        ["Padding a batch of 243 to 256 added 130 block references to the 2,430 of the real rows"],
    ),
    "late-compile that never ended": (
        [span("compile.running", 0, 5, LATE, UNFINISHED)],
        ["at least 5.0 s", "still running"],
    ),
    "late-compile that was announced and ended": (
        [UNFINISHED, span("compile.running", 0, 5, LATE, UNFINISHED)],
        ["1 compile after warm-up took 9.0 s"],
    ),
    "late-compile in cumulative metrics only": (
        [point("compiles", count, {"stage": "serving"}, time) for count, time in [(3, 2), (1, 1)]],
        ["3 compiles after warm-up."],
    ),
    "preemption in delta metrics, one sent twice": (
        [point("preemptions", 2, {"preemption.mode": "swap"}, time, delta=True) for time in (1, 2, 2)],
        ["4 preemptions.", "4 swapped"],
    ),
    "recompile": (
        [
            span("compile", 0, 1, {"stage": "unknown"}),
            span("compile", 1, 3, LATE | {"stage": "unknown", "compile.reason": "r"}),
        ],
        ["1 recompile of forward took 2.0 s."],
    ),
    "eager-fallback": (
        [point("compile.eager_fallback", 1, {"code.function.name": "forward"})],
        ["forward hit torch's recompile limit: each new variant now runs uncompiled."],
    ),
    "eager-fallback on a guard that is no shape": (
        [span("compile", 0, 1, {"compile.outcome": "limit", "compile.reason": "17/7: self.layer_idx == 7  # source"})],
        ["the guard that failed: self.layer_idx == 7'", "Move that value out"],
    ),
    "eager-fallback of a wrapper": (
        [span("compile", 0, 1, {"compile.outcome": "eager", "code.function.name": "outer.<locals>.wrapper"})],
        ["'note'", "torch gave up compiling outer.wrapper"],
    ),
    "compile-cache-miss": (
        [span("compile", 0, end, {"stage": "warmup", "compile.cache": how}) for end, how in [(1, "hit"), (20, "miss")]],
        ["1 of 2 compiles missed the compile cache and took 20.0 s."],
    ),
    "slow-startup": (
        [READY, span("warmup", -40, 0, parent=READY), span("compile", -35, -5, {"stage": "warmup"}, READY)],
        ["Start-up took 50.0 s; the largest part was compiling, at 30.0 s (60%).", "warm-up 10.0 s"],
    ),
    "failed-startup": (
        [BROKEN, span("model.load", 1, 8, {"error.type": "MemoryError"}, BROKEN)],
        ["after 8.0 s it raised MemoryError", "It was in: model load."],
    ),
    "failed-startup that hangs": ([span("worker.init", 0, 1)], ["had not become ready", "worker set-up"]),
    "warmup-gap": ([span("warmup", 0, 1, {"warmup.gaps": ["decode stops at 4"]})], ["may send: decode stops at 4."]),
    "unused-bucket leaves out one that was used later": (
        [
            point("step.requests", 9, count=9),
            point("bucket.unused_time", 50, DECODE | {"bucket.shape": "batch=2"}, time=1),
            point("bucket.unused_time", 7, DECODE | {"bucket.shape": "batch=4"}, time=2),
            *(
                point("buckets", count, DECODE | {"bucket.state": state}, 2)
                for state, count in [("warmed", 3), ("unused", 1)]
            ),
        ],
        ["1 of 3 warmed buckets went unused in 9 steps, and cost 7.0 s", "decode batch=4 (7.0 s)"],
    ),
    "large-holder": (
        [point("kv_cache.limit", 100, {"tier": "device"}), *(request(f"r{n}", 0, 1, n) for n in (2, 3, 80))],
        ["r80, peaked at 80 GPU blocks (80% of the pool); the median is 3."],
    ),
    "leak": ([span("kv_cache.retained", 0, 5, RETAINED)], ["error", "kept 12 GPU blocks and never released them"]),
    "leak in the metrics only": (
        [point("kv_cache.retained.age", 60, time=2), point("kv_cache.retained.age", 0, time=3)],
        ["kept its GPU blocks for at least 60.0 s"],
    ),
    "leak that ended": (
        [
            span("kv_cache.retained", 0, 9, RETAINED | {"kv_cache.retained.released": True}),
            span("kv_cache.retained", 0, 5, RETAINED),
        ],
        ["warning", "1 finished request kept 12 GPU blocks for up to 9.0 s"],
    ),
    "stall": (
        [span("stall", 0, 30, STUCK | {"code.stacktrace": STACKS, "step.ranks_not_returned": [0]})],
        [
            "stuck in step 9 for at least 30.0 s, holding up 2 requests, and did not recover.",
            "['It was in all_reduce (torch/distributed/c10d.py:20).', 'Rank 0",
        ],
    ),
    "stall that went on after its notice": (
        [span("stall", 10, 40, STUCK), *(point("stall.age", age, time=10 + at) for age, at in [(600, 601), (0, 605)])],
        ["for at least 600 s"],
    ),
    "stall with every thread waiting": (
        [span("stall", 0, 30, STUCK | {"code.stacktrace": STACKS.partition("\n Thread 1")[0]})],
        ["It was in main (/app/serve.py:8)."],
    ),
    "stall that ended": (
        [
            span("stall", 0, 45, STUCK | {"stall.recovered": True}),
            span("stall", 0, 30, STUCK | {"blackbox.path": "/b"}),
        ],
        ["for 45.0 s, holding up 2 requests, and then went on.", "'count': 1,", "blackbox /b"],
    ),
    "stall of a starved scheduler": (
        [
            span(
                "stall",
                0,
                30,
                {"stall.kind": "starved", "request.id": "a", "stall.blocks_needed": 9, "stall.blocks_free": 4},
            )
        ],
        ["a, needs 9 more blocks; free: 4.", "does not fit"],
    ),
    "crash": (
        [
            span(
                "crash",
                1,
                1,
                {
                    "error.type": "killed",
                    "process.pid": 5,
                    "step.number": 9,
                    "request.ids": ["a"],
                    "blackbox.path": "/a b",
                },
            )
        ],
        ["crashed in step 9, with 1 request in the batch: process 5 was killed", "blackbox '/a b'"],
    ),
    "failed-request": (
        [request("a", 0, 1, 1, {"error.type": "engine_error"}), request("b", 0, 1, 1)],
        ["1 of 2 requests failed: 1 with engine_error."],
    ),
    "incomplete-data of a silent rank": ([span("startup", 0, 1, {"ranks.silent": ["1"]})], ["1 rank sent nothing"]),
    "incomplete-data": (
        [
            point("hook.status", 1, {"hook.name": "h", "hook.state": "missing"}),
            point("dropped", 5, {"dropped.reason": "overrun"}),
        ],
        ["1 hook did not work; we lost 5 facts", "h (missing)", "JOURNAL_MEGABYTES"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_finding(tmp_path, case):
    items, phrases = CASES[case]
    (finding,) = data(write(tmp_path, *items))["findings"]
    assert finding["name"] == case.split()[0]
    for phrase in phrases:
        assert phrase in " ".join([str(finding), finding["summary"], finding["advice"]])


def test_all_together_come_worst_first_and_have_the_public_names(tmp_path):
    path = write(tmp_path, *(item for items, _ in CASES.values() for item in items))
    findings = data(path)["findings"]
    assert [each["name"] for each in findings[:3]] == ["crash", "failed-startup", "stall"]
    severities = [each["severity"] for each in findings]
    assert severities == sorted(severities, key=["error", "warning", "note"].index)
    assert sorted(each["name"] for each in findings) == sorted(NAMES)
    assert report(path).exit_code == 0
    assert (tmp_path / "made-up.report.html").read_text().count('<article class="finding') == len(NAMES)


def test_a_healthy_run_says_so_in_a_line(tmp_path):
    routine = point("dropped", 9, {"dropped.reason": "rate_cap"}), point("compiles", 0, {"stage": "serving"})
    routine += (point("kv_cache.retained.age", 0.1),)
    result = report("--fail-on", "any", write(tmp_path, span("startup", -5, 0), request("a", 0, 1, 3), *routine))
    assert result.exit_code == 0
    assert result.stdout.startswith("Healthy: no late compile, preemption, leak or stall in 1 request.\n\nEngine")


def test_what_is_not_known_is_not_a_zero(tmp_path):
    path = write(tmp_path, request("a", 0, 1, 3), point("gen_ai.server.request.duration", 9, count=9))
    assert data(path)["requests"][0]["host_blocks_peak"] is None
    text = words(report(path).stdout)
    assert "CPU" not in text
    assert "9 requests, 1 of them traced" in text


def test_a_pause_too_short_for_a_stall_is_still_named(tmp_path):
    steps = span("step", 0, 20, {"step.number": 3}), span("step", 20, 20.1, {"step.number": 4})
    path = write(tmp_path, *steps, point("step.requests", 9, count=9))
    assert "the slowest traced: step 3, 20.0 s" in words(report(path).stdout)
