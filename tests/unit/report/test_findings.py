"""Each finding, from the least data that shows it."""

from collections.abc import Sequence
from typing import NamedTuple

import pytest

from otel_llm_inference.report.analysis.finding import NAMES
from unit.report.reporting import (
    data,
    explained,
    figures,
    missing,
    point,
    report,
    request,
    said,
    section,
    shown,
    span,
    write,
)

LATE = {"stage": "serving", "compile.kind": "dynamo", "code.function.name": "forward", "step.number": 7}
MISS = {"compile.miss.dimension": "x.shape[1]", "compile.miss.size": 3, "compile.miss.warmed_sizes": [2, 4]}
REFUSED = {"compile.outcome": "failed", "compile.limit": "accumulated_recompile_limit=3"}
REJECTED = {
    "compile.cache": "miss",
    "compile.cache.key": "fc69",
    "compile.cache.key_parts": ["config=ab"],
    "compile.cache.miss_reason": "load_failed",
    "compile.cache.error": "EOFError",
}
CPU, CPU_WAIT, NO_PYC = "imports.cpu_seconds", "imports.cpu_wait_seconds", "imports.without_bytecode"
STUCK = {"stall.kind": "step", "step.number": 9, "request.ids": ["req-a", "req-b"], "stall.recovered": False}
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
RETAINED = {"request.id": "req-a", "kv_cache.blocks": 12, "kv_cache.retained.released": False}
QUEUED = span("request", 0, 10, {"request.id": "req-a"})
DECODE = {"bucket.family": "decode"}
VLLM = {"engine.name": "vllm"}
WHALE = span("request", 0, 60, VLLM | {"request.id": "whale", "gen_ai.usage.input_tokens": 9000})
GONE = {"gen_ai.response.finish_reasons": ["abort"], "request.time.queue.kv_blocks": 1.9, "request.time.prefill": 0.1}
SLOWED = {"step.number": 12, "slowdown.steps": 1, "slowdown.lost_seconds": 1.6, "request.ids": ["req-a"]}
BESIDE_ROOM = {"imbalance.seconds": 3.0, "imbalance.peer": "rank 1"}
CROWDED = {"cpu.lost_seconds": 200.0, "cpu.threads": 64, "cpu.processes": 4, "cpu.cores": 8.5, "cpu.limit": "quota"}


class Expected(NamedTuple):
    severity: str
    count: int
    seconds: float | None
    summary: Sequence[str]  # all of its figures, and the names that it must give
    facts: Sequence[str] = ()  # other figures, ids and flags, anywhere in the finding
    absent: Sequence[str] = ()


def waited(kind, place, seconds):
    return {"startup.waits.kinds": [kind], "startup.waits.places": [place], "startup.waits.seconds": [seconds]}


def delayed(part, seconds, by="whale"):
    known = {"request.id": f"req-{seconds}", "gen_ai.usage.input_tokens": 20, "request.time.decode": 1.0}
    blame = {"ids": [by], "parts": [part], "seconds": [float(seconds)]} if by else {}
    known |= {f"request.time.{part}": float(seconds)} | {f"request.delayed_by.{key}": it for key, it in blame.items()}
    return span("request", 0, seconds + 1, VLLM | known)


def prefixes(hits, evicted, curve):
    """In thousands of a hundred thousand tokens."""
    found = [point("kv_cache.hits", hits * 1000, VLLM | {"hit.source": "device"})]
    for cause, share in ("evicted", evicted), ("new", 100 - hits - evicted):
        found.append(point("kv_cache.misses", share * 1000, {"miss.cause": cause}))
    factors = zip(("0.5", "1", "2", "4", "8", "unlimited"), curve, strict=True)
    return found + [point("kv_cache.projected_hits", it * 1000, {"capacity.factor": name}) for name, it in factors]


CASES = {
    "speculation": (
        [
            point("speculation.tokens", 9000, {"draft.state": "drafted"}),
            point("speculation.tokens", 12, {"draft.state": "accepted"}),
        ],
        Expected("warning", 8988, None, ["12", "9,000"], []),
    ),
    "runaway-output": (
        [
            point("request.faulty_outputs", 30, {"output.fault": "runaway"}),
            point("tokens", 60_000, {"token.type": "runaway"}),
            point("tokens", 600_000, {"token.type": "output"}),
        ],
        Expected("note", 30, None, ["30"], ["60,000", "10%", "eos_token_id"]),
    ),
    "corrupted-output": (
        [point("request.faulty_outputs", 3, {"output.fault": "corrupted"})],
        Expected("error", 3, None, ["3"], []),
    ),
    "slow-step": (
        [span("step", at, at + length, {"step.number": at}) for at, length in enumerate([0.25, 0.25, 6], 1)],
        Expected("warning", 1, 6, ["1", "6.0 s", "250 ms"], ["3", "OTEL_LLM_INFERENCE_STALL_SECONDS=1"]),
    ),
    "queueing": (
        [QUEUED, span("request.queue", 0, 8, parent=QUEUED)],
        Expected("note", 1, 8, ["1", "8.0 s"], ["80%", "req-a"]),
    ),
    "imbalance": (
        [span("request", 0, 4, VLLM | BESIDE_ROOM | {"request.id": "req-i", "request.time.queue.batch_slots": 4.0})],
        Expected("warning", 1, 3, ["75%", "4.0 s", "1"], ["req-i", "X-data-parallel-rank"], ["replica"]),
    ),
    "no-kv-cache in a model that keeps none": (
        [point("step.repeated_tokens", 5000, {"generate.use_cache": True})],
        Expected("warning", 1, None, [], ["5,000"], ["use_cache=True"]),
    ),
    "no-kv-cache for a few tokens": (
        [point("step.repeated_tokens", 50, {"generate.use_cache": False})],
        Expected("note", 1, None, [], ["50", "use_cache=True"]),
    ),
    "blocking-generate seen only in metrics": (
        [point("request.waste_time", 900, VLLM | {"waste.kind": "blocking_call"})],
        Expected("warning", 1, 900, [], ["vllm serve"]),
    ),
    "too-many-threads for the quota that ranks share": (
        [span("request", 0, 4, CROWDED | {"request.id": "req-c", "request.time.decode": 400.0})],
        Expected("warning", 1, 200, ["50%"], ["64 threads", "4 workers", "quota", "8.5", "OMP_NUM_THREADS=2"]),
    ),
    "expired-lease seen only in metrics": (
        [point("kv_cache.expired_leases", 4)],
        Expected("warning", 4, None, ["4"], ["kv_transfer_params"]),
    ),
    "failed-transfer": (
        [span("request", 0, 1, {"request.id": "req-t", "engine.role": "decode", "request.recomputed_tokens": 299})],
        Expected("warning", 1, None, ["1", "299"], ["req-t"]),
    ),
    "slow-server": (
        [delayed("server", 38, by=None)],
        Expected("note", 1, 38, ["1", "38.0 s"], ["detokenizer"]),
    ),
    "preprocessing": (
        [delayed("tokenizer_wait", 14, by="cmpl-document")],
        Expected("warning", 1, 14, ["1", "14.0 s"], ["cmpl-document", "--renderer-num-workers"]),
    ),
    "preprocessing of media": (
        [delayed("media_wait", 3, by="cmpl-album")],
        Expected("warning", 1, 3, ["1", "3.0 s"], ["cmpl-album", "--api-server-count"], ["--renderer-num-workers"]),
    ),
    "queueing behind one long prompt": (
        [WHALE, delayed("queue.token_budget", 50), delayed("queue.token_budget", 40)],
        Expected("warning", 2, 50, ["2", "5 s", "50.0 s"], ["whale", "9,000", "--long-prefill-token-threshold"]),
    ),
    "queueing for slots, with room in the cache": (
        [delayed("queue.batch_slots", 9, by=None)],
        Expected("note", 1, 9, ["1", "9.0 s"], ["--max-num-seqs"]),
    ),
    "queueing for slots, with a cache that is short too": (
        [delayed("queue.batch_slots", 9, by=None), delayed("queue.kv_blocks", 3, by=None)],
        Expected("note", 1, 9, ["1", "9.0 s"], ["replica"], ["--max-num-seqs"]),
    ),
    "interference": (
        [WHALE, delayed("interference", 6)],
        Expected("warning", 1, 6, ["1", "6.0 s"], ["whale", "--long-prefill-token-threshold"], ["--max-num-batched"]),
    ),
    "slow-step with its cause": (
        [span("slowdown", 0, 2, SLOWED | {"slowdown.cause": "gc", "slowdown.gc_generation": 2, "process.pid": 55})],
        Expected("warning", 1, 1.6, ["1", "1.6 s"], ["12", "55", "req-a", "gc.freeze()"]),
    ),
    "slow-step too short to be a warning": (
        [span("slowdown", 0, 1, SLOWED | {"slowdown.cause": "unknown", "slowdown.lost_seconds": 0.3})],
        Expected("note", 1, 0.3, ["1", "300 ms"], absent=["gc", "device's clocks"]),
    ),
    "prefix-cache": (
        [
            span("startup", 0, 1, VLLM),
            *prefixes(14, 22, [9, 14, 20, 33, 34, 36]),
            span("kv_cache.init", 0, 1, VLLM | {"kv_cache.bytes": 10 << 30}),
        ],
        Expected("warning", 22_000, None, ["14%", "22"], ["4", "40.0 GiB", "33%", "22%", "--kv-offloading-size"]),
    ),
    "abandoned-request": (
        [span("request", 0, 2, GONE | {"request.id": f"gone-{at}"}) for at in range(4)],
        Expected("warning", 4, None, ["4", "4", "2.0 s"], ["95%", "KV blocks", "gone-0"]),
    ),
    "prefix-cache that only a far larger pool would hold": (
        prefixes(14, 22, [14, 14, 14, 14, 15, 36]),
        Expected("warning", 22_000, None, ["14%", "22"], ["8", "36%"], ["would not help"]),
    ),
    "late-compile on two ranks": (
        [span("compile", rank, 10 + rank, LATE | {"rank": rank, "request.ids": ["req-a", "req-b"]}) for rank in (0, 1)],
        Expected("warning", 2, 11, ["2", "2", "11.0 s"], ["forward", "7", "10.0 s"]),
    ),
    "late-compile of a dimension that equals the batch size by chance": (
        [span("compile", 0, 1, LATE | MISS | {"batch.size": 3, "compile.preemptions.steps_ago": 1})],
        Expected("warning", 1, 1, ["1", "1.0 s", "3", "2", "4", "x.shape[1]"], ["torch._dynamo.mark_dynamic"]),
    ),
    "late-compile of warmed sizes in a new combination": (
        [span("compile", 0, 1, LATE | MISS | {"compile.miss.size": 4, "compile.nearest": ["(2, 2)"]})],
        Expected("warning", 1, 1, ["1", "1.0 s", "forward"]),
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
        Expected("warning", 1, 1, ["1", "1.0 s"], ["243", "256", "130", "2,430"]),
    ),
    "late-compile that never ended": (
        [span("compile.running", 0, 5, LATE, UNFINISHED)],
        Expected("warning", 1, 5, ["1", "at least 5.0 s"]),
    ),
    "late-compile that was announced and ended": (
        [UNFINISHED, span("compile.running", 0, 5, LATE, UNFINISHED)],
        Expected("warning", 1, 9, ["1", "9.0 s"]),
    ),
    "late-compile in cumulative metrics only": (
        [point("compiles", count, {"stage": "serving"}, time) for count, time in [(3, 2), (1, 1)]],
        Expected("warning", 3, None, ["3"]),
    ),
    "preemption in delta metrics, one sent twice": (
        [point("preemptions", 2, {"preemption.mode": "swap"}, time, delta=True) for time in (1, 2, 2)],
        Expected("warning", 4, None, ["4"]),
    ),
    "recompile": (
        [
            span("compile", 0, 1, {"stage": "unknown"}),
            span("compile", 1, 3, LATE | {"stage": "unknown", "compile.reason": "r"}),
        ],
        Expected("warning", 1, 2, ["1", "2.0 s", "forward"]),
    ),
    "recompile-limit is no late compile": (
        [span("compile", at, at + 1, LATE | REFUSED) for at in range(2)],
        Expected("error", 2, None, ["3", "2", "forward"], ["torch._dynamo.config.accumulated_recompile_limit"]),
    ),
    "recompile-limit in an older recording is no recompile": (
        [
            span(
                "compile",
                0,
                1,
                {"compile.outcome": "failed", "error.type": "FailOnRecompileLimitHit", "compile.reason": "r"},
            )
        ],
        Expected("error", 1, None, ["1"], ["torch._dynamo.config.recompile_limit"]),
    ),
    "eager-fallback": (
        [point("compile.eager_fallback", 1, {"code.function.name": "forward"})],
        Expected("warning", 1, None, ["forward"], ["torch._dynamo.config.recompile_limit"]),
    ),
    "eager-fallback on a guard that is no shape": (
        [span("compile", 0, 1, {"compile.outcome": "limit", "compile.reason": "17/7: self.layer_idx == 7  # source"})],
        Expected("warning", 1, None, [], ["self.layer_idx == 7"], absent=["17/7", "# source"]),
    ),
    "eager-fallback of a wrapper": (
        [span("compile", 0, 1, {"compile.outcome": "eager", "code.function.name": "outer.<locals>.wrapper"})],
        Expected("note", 1, None, ["outer.wrapper"], ["TORCH_LOGS=graph_breaks"]),
    ),
    "compile-cache-miss": (
        [span("compile", 0, end, {"stage": "warmup", "compile.cache": how}) for end, how in [(1, "hit"), (20, "miss")]],
        Expected("note", 1, 20, ["1", "2", "20.0 s"], ["TORCHINDUCTOR_CACHE_DIR"]),
    ),
    "compile-cache-miss of a model that was saved and cannot be loaded": (
        [
            span("compile", at, end, REJECTED | {"compile.kind": kind})
            for at, end, kind in [(0, 2, "aot_load"), (2, 9, "aot")]
        ],
        Expected("note", 1, 9, ["1", "9.0 s", "loaded"], ["fc69", "config=ab", "EOFError"], absent=["first start"]),
    ),
    "compile-cache-miss of such a model in an older recording": (
        [span("compile", 0, 2, {"compile.kind": "aot_load", "compile.cache": "miss"})],
        Expected("note", 1, 2, ["1", "2.0 s"], absent=["first start", "changed"]),
    ),
    "slow-startup": (
        [READY, span("warmup", -40, 0, parent=READY), span("compile", -35, -5, {"stage": "warmup"}, READY)],
        Expected("note", 1, 50, ["50.0 s", "30.0 s", "60%", "compiling"], ["warm-up", "10.0 s"]),
    ),
    **{
        f"slow-startup with imports {how}": (
            [READY, span("imports", -50, -10, known, READY)],
            Expected("note", 1, 50, ["50.0 s", "40.0 s", "80%", "imports"], facts, absent),
        )
        for how, known, facts, absent in [
            ("that compile", {CPU: 39.0, NO_PYC: 0.9}, ["39.0 s", "90%", "compileall"], ["disk"]),
            ("that run", {CPU: 39.0, NO_PYC: 0.0}, ["PYTHONPROFILEIMPORTTIME=1"], ["disk", "pyc"]),
            ("that lack a CPU", {CPU: 9.0, CPU_WAIT: 30.0}, ["30.0 s", "CPU limit"], ["disk", "pyc"]),
            ("that are blocked", {CPU: 9.0, CPU_WAIT: 1.0, NO_PYC: 1.0}, ["30.0 s", "disk"], ["compileall", "limit"]),
            ("in an older recording", {}, [], ["disk", "pyc"]),
        ]
    },
    **{
        f"slow-startup whose {phase} had {kind}": (
            [READY, span(phase, -50, -10, waited(kind, place, 38.0), READY)],
            Expected("note", 1, 50, ["50.0 s", "40.0 s", "80%"], ["38.0 s", place, *facts], absent),
        )
        for phase, kind, place, facts, absent in [
            ("engine.config", "hub_request", "a.py:1", ["network", "HF_HUB_OFFLINE=1"], ["VLLM_CACHE_ROOT"]),
            ("engine.config", "subprocess", "vllm/model_executor/models/registry.py:9", ["VLLM_CACHE_ROOT"], ["hub"]),
            ("model.load", "hub_download", "a.py:1", ["HF_HOME"], ["OFFLINE"]),
            ("model.load", "disk", "a.py:1", ["local disk"], ["hub"]),
            ("model.load", "cpu", "a.py:1", ["computing"], ["local disk"]),
            ("warmup", "cpu_wait", "a.py:1", ["CPU limit"], ["shapes"]),
        ]
    },
    "failed-startup that was stopped while it waited": (
        [
            STOPPED := span("startup", 0, 8, {"error.type": "KeyboardInterrupt"}),
            span("engine.config", 1, 8, waited("hub_request", "a.py:1", 6.0), STOPPED),
        ],
        Expected("note", 1, 8, ["8.0 s"], ["6.0 s", "model hub's", "a.py:1"]),
    ),
    "failed-startup names the process": (
        [
            BROKEN,
            span("imports", 0, 1, {"process.pid": 5, "role": "api_server"}, BROKEN),
            span("worker.init", 1, 2, {"process.pid": 6, "role": "worker", "rank": 3}, BROKEN),
            span("model.load", 2, 8, {"process.pid": 6, "error.type": "unfinished"}, BROKEN),
        ],
        Expected("error", 1, 8, ["8.0 s"], ["worker of rank 3"]),
    ),
    "failed-startup": (
        [BROKEN, span("model.load", 1, 8, {"error.type": "MemoryError"}, BROKEN)],
        Expected("error", 1, 8, ["8.0 s", "MemoryError"], ["model load"]),
    ),
    "failed-startup that hangs": ([span("worker.init", 0, 1)], Expected("error", 1, None, [], ["worker set-up"])),
    "warmup-gap": (
        [point("warmup.gap.steps", 7, {"warmup.gap": "decode stops at 4", "warmup.gap.reach": "beyond"})],
        Expected("warning", 1, None, ["7", "4"], ["decode stops at 4"]),
    ),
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
        Expected("note", 1, 7, ["1", "3", "9", "7.0 s"], ["decode", "batch=4"], absent=["batch=2"]),
    ),
    "large-holder": (
        [point("kv_cache.limit", 100, {"tier": "device"}), *(request(f"r{n}", 0, 1, n) for n in (2, 3, 80))],
        Expected("note", 1, None, ["80", "80%", "3", "r80"]),
    ),
    "leak": ([span("kv_cache.retained", 0, 5, RETAINED)], Expected("error", 1, None, ["1", "12"], ["req-a"])),
    "leak in the metrics only": (
        [point("kv_cache.retained.age", 60, time=2), point("kv_cache.retained.age", 0, time=3)],
        Expected("warning", 1, None, ["at least 60.0 s"]),
    ),
    "leak that ended": (
        [
            span("kv_cache.retained", 0, 9, RETAINED | {"kv_cache.retained.released": True}),
            span("kv_cache.retained", 0, 5, RETAINED),
        ],
        Expected("warning", 1, None, ["1", "12", "9.0 s"], ["req-a"]),
    ),
    "stall": (
        [span("stall", 0, 30, STUCK | {"code.stacktrace": STACKS, "step.ranks_not_returned": [0]})],
        Expected(
            "error",
            1,
            30,
            ["9", "at least 30.0 s", "2"],
            ["all_reduce", "torch/distributed/c10d.py:20", "0", "req-a", "req-b"],
            absent=["serve.py", "dequeue"],
        ),
    ),
    "stall that went on after its notice": (
        [span("stall", 10, 40, STUCK), *(point("stall.age", age, time=10 + at) for age, at in [(600, 601), (0, 605)])],
        Expected("error", 1, 600, ["9", "at least 600 s", "2"]),
    ),
    "stall with every thread waiting": (
        [span("stall", 0, 30, STUCK | {"code.stacktrace": STACKS.partition("\n Thread 1")[0]})],
        Expected("error", 1, 30, ["9", "at least 30.0 s", "2"], ["main", "/app/serve.py:8"], absent=["threading.py"]),
    ),
    "stall that ended": (
        [
            span("stall", 0, 45, STUCK | {"stall.recovered": True}),
            span("stall", 0, 30, STUCK | {"blackbox.path": "/b"}),
        ],
        Expected("error", 1, 45, ["9", "45.0 s", "2"], ["blackbox /b"]),
    ),
    "stall of a starved scheduler": (
        [
            span(
                "stall",
                0,
                30,
                {"stall.kind": "starved", "request.id": "req-a", "stall.blocks_needed": 9, "stall.blocks_free": 4},
            )
        ],
        Expected("error", 1, 30, ["at least 30.0 s"], ["req-a", "9", "4"]),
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
                    "request.ids": ["req-a"],
                    "blackbox.path": "/a b",
                },
            )
        ],
        Expected("error", 1, None, ["9", "1", "5"], ["req-a", "blackbox '/a b'"]),
    ),
    "failed-request": (
        [request("req-a", 0, 1, 1, {"error.type": "engine_error"}), request("req-b", 0, 1, 1)],
        Expected("error", 1, None, ["1", "2", "1", "engine_error"], ["req-a"], absent=["req-b"]),
    ),
    "failed-request among rejections": (
        [request("rejected-1", 0, 1, 1, {"error.type": "503"}), request("req-a", 1, 2, 1, {"error.type": "KeyError"})],
        Expected("warning", 2, None, ["2", "2", "1", "503", "1", "KeyError"], ["req-a"], absent=["rejected-1"]),
    ),
    "incomplete-data of a silent rank": (
        [span("startup", 0, 1, {"ranks.silent": ["3"]})],
        Expected("warning", 1, None, ["1"], ["3"]),
    ),
    "incomplete-data": (
        [
            point("hook.status", 1, {"hook.name": "the.hook", "hook.state": "missing"}),
            point("dropped", 5, {"dropped.reason": "overrun"}),
        ],
        Expected("warning", 6, None, ["1", "5"], ["the.hook", "missing", "OTEL_LLM_INFERENCE_JOURNAL_MEGABYTES"]),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_finding(tmp_path, case):
    items, expected = CASES[case]
    (finding,) = data(write(tmp_path, *items))["findings"]
    assert (finding["name"], finding["severity"]) == (case.split()[0], expected.severity)
    assert (finding["count"], finding["seconds"]) == (expected.count, pytest.approx(expected.seconds))
    assert figures(finding["summary"]) == figures("; ".join(expected.summary))
    assert not missing(finding["summary"], *expected.summary)
    assert not missing(said(finding), *expected.facts)
    assert not [each for each in expected.absent if each in said(finding)]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("late-compile on two ranks", ["7", "10.0 s", "2"] * 2 + ["2"]),
        ("preemption in delta metrics, one sent twice", ["4"]),
    ],
    ids=["ranks", "swaps"],
)
def test_the_evidence_counts(tmp_path, case, expected):
    (finding,) = data(write(tmp_path, *CASES[case][0]))["findings"]
    assert figures(" ".join(finding["evidence"])) == sorted(expected)


def test_a_missed_size_says_how_long_after_a_preemption_and_where_warm_up_ends(tmp_path):
    def late(changes):
        return data(write(tmp_path, span("compile", 0, 1, LATE | MISS | changes)))["findings"][0]

    usual = late({})
    assert figures(late({"compile.preemptions.steps_ago": 6})["summary"]) == sorted([*figures(usual["summary"]), "6"])
    assert missing(usual["advice"], "3", "4") == ["4"]
    assert not missing(late({"compile.miss.size": 5})["advice"], "5", "4")


def test_late_compiles_are_grouped_by_cause_the_costliest_first(tmp_path):
    changed = LATE | {"compile.changes": ["cache is Static, and was Dynamic"], "compile.reason": "size mismatch"}
    late = span("compile", 0, 3, LATE | MISS), span("compile", 3, 5, changed), span("compile", 5, 7, changed)
    (finding,) = data(write(tmp_path, *late))["findings"]
    by_cache, by_size, *_ = finding["evidence"]
    assert not missing(by_cache, "2", "4.0 s", "Static")
    assert not missing(by_size, "1", "3.0 s", "x.shape[1]")
    assert finding["summary"].index("Static") < finding["summary"].index("x.shape[1]")
    assert "mismatch" not in said(finding)


STARVED = {"stall.kind": "starved", "stall.blocks_free": 4}
LIMIT = {"compile.outcome": "limit"}
# What no figure shows: a field, a span, the span's attributes in cases that read alike, and in one that must not.
CONTRASTS = {
    "a request that does not fit": (
        "advice",
        "stall",
        [STARVED, STARVED | {"stall.blocks_needed": 4}],
        STARVED | {"stall.blocks_needed": 5},
    ),
    "a guard that is no shape": (
        "advice",
        "compile",
        [LIMIT, LIMIT | {"compile.reason": "size mismatch"}],
        LIMIT | {"compile.reason": "n == 7"},
    ),
    "a recompile for a value that is called a size": (
        "advice",
        "compile",
        [{"compile.reason": "size mismatch"}, {"compile.reason": "2 <= x.size()[0]"}],
        {"compile.reason": "batch_size == 7"},
    ),
    "a kernel whose cache was kept": (
        "advice",
        "compile",
        [LATE | {"compile.kind": "flashinfer", "compile.cache": "miss"}],
        LATE | {"compile.kind": "flashinfer", "compile.cache": "hit"},
    ),
    "a new combination of sizes": ("summary", "compile", [LATE], LATE | {"compile.nearest": ["(2, 2)"]}),
    "a compile straight after a preemption": (
        "summary",
        "compile",
        [LATE | {"compile.preemptions.steps_ago": 0}],
        LATE | {"compile.preemptions.steps_ago": 1},
    ),
    "an engine that is stuck in its log": (
        "advice",
        "stall",
        [STUCK | {"code.stacktrace": STACKS}],
        STUCK | {"code.stacktrace": 'Process 5 (rank 0)\n Thread 0\n  File "logging/__init__.py", line 9 in emit'},
    ),
    "a killed process": ("advice", "crash", [{}, {"error.type": "MemoryError"}], {"error.type": "killed"}),
}


@pytest.mark.parametrize("case", CONTRASTS)
def test_it_is_told_apart(tmp_path, case):
    field, name, alike, other = CONTRASTS[case]
    *usual, special = (data(write(tmp_path, span(name, 0, 9, each)))["findings"][0][field] for each in [*alike, other])
    assert len(set(usual)) == 1
    assert special not in usual


def test_all_together_come_worst_first_and_have_the_public_names(tmp_path):
    path = write(tmp_path, *(item for items, _ in CASES.values() for item in items), span("preemption", 0.5, 0.5))
    findings = data("--slo", "duration.p50=1ms", path)["findings"]
    assert [each["name"] for each in findings[:3]] == ["crash", "failed-startup", "stall"]
    severities = [each["severity"] for each in findings]
    assert severities == sorted(severities, key=["error", "warning", "note"].index)
    without_a_crash = ["failed-step", "failed-command", "overload"]  # they are tested on real runs
    without_a_crash += ["imbalance"]  # it must account for most of the queueing
    assert sorted([each["name"] for each in findings] + without_a_crash) == sorted(NAMES)
    assert report("--slo", "duration.p50=1ms", path).exit_code == 0
    assert (tmp_path / "made-up.report.html").read_text().count('<article class="finding') == len(findings)


def test_a_long_request_that_had_ended_is_not_blamed_for_preemptions(tmp_path):
    small = [request(f"r{at}", 10, 20, 3) for at in range(4)]
    preempted = span("preemption", 15, 15, {"request.id": "r1"})
    for end, blamed in (9, []), (16, ["large-holder"]):
        findings = data(write(tmp_path, request("long", 0, end, 40), *small, preempted))["findings"]
        assert [each["name"] for each in findings] == ["preemption", *blamed]


def test_a_request_that_mostly_queued_is_still_told_how_to_end_its_waste(tmp_path):
    spent = {"request.id": "req-c", "request.time.decode": 1.0, "request.time.queue.batch_slots": 3.0}
    advice = explained("req-c", write(tmp_path, span("request", 0, 4, CROWDED | spent)))["advice"]
    assert not missing(advice, "larger batch", "OMP_NUM_THREADS=2")


def test_a_healthy_run_says_so_in_a_line(tmp_path):
    routine = point("dropped", 9, {"dropped.reason": "rate_cap"}), point("compiles", 0, {"stage": "serving"})
    routine += point("kv_cache.retained.age", 0.1), point("kv_cache.limit", 100, {"tier": "device"})
    path = write(tmp_path, span("startup", -5, 0), request("req-a", 0, 1, 3), *routine)
    result = report("--fail-on", "any", path)
    assert (result.exit_code, shown(result.stdout)) == (0, {})
    assert (data(path)["healthy"], data(path)["findings"]) == (True, [])
    (verdict,) = result.stdout.partition("\n\n")[0].splitlines()
    assert figures(verdict) == ["1"]
    assert not missing(verdict, "compile", "preemption", "leak", "stall")


def test_what_is_not_known_is_not_a_zero(tmp_path):
    path = write(tmp_path, request("req-a", 0, 1, 3), point("gen_ai.server.request.duration", 9, count=9))
    assert data(path)["requests"][0]["host_blocks_peak"] is None
    text = report(path).stdout
    assert "CPU" not in text
    assert figures(section(text, "Requests")) == ["1", "9"]


def test_a_pause_too_short_for_a_stall_is_still_named(tmp_path):
    steps = span("step", 0, 20, {"step.number": 3}), span("step", 20, 20.1, {"step.number": 4})
    path = write(tmp_path, *steps, point("step.requests", 9, count=9))
    assert not missing(section(report(path).stdout, "Steps"), "3", "20.0 s")
