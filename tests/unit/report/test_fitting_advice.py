"""One finding can have several causes, and its advice and severity follow the one that was recorded."""

import re

import pytest

from otel_llm_inference.report.analysis import overview, remedies
from otel_llm_inference.report.analysis.tuning.predictor import Predictor
from otel_llm_inference.report.load.reading import read
from otel_llm_inference.report.model import replayable
from unit.report.reporting import SAMPLES, data, explained, findings_by_name, point, span, write

VLLM = {"engine.name": "vllm"}


def finding(tmp_path, name, *items):
    return findings_by_name(data(write(tmp_path, *items)))[name]


@pytest.mark.parametrize(
    ("cause", "steps", "file", "is_log"),
    [
        ("server", 0, "logging/__init__.py", True),
        ("host", 1, "logging/__init__.py", True),
        ("host", 200, "logging/__init__.py", False),
        ("server", 0, "app.py", False),
    ],
)
def test_a_pause_in_a_write_to_the_log_is_blamed_on_its_reader(tmp_path, cause, steps, file, is_log):
    known = {"slowdown.cause": cause, "slowdown.steps": steps, "slowdown.lost_seconds": 10.0}
    found = finding(tmp_path, "slow-step", span("slowdown", 0, 10, known | {"code.file.path": file}))
    assert ("to the log" in found["summary"], "stdout" in found["advice"]) == (is_log, is_log)


@pytest.mark.parametrize(("held", "flag"), [(0.8, "--renderer-num-workers"), (0.05, "--api-server-count")])
def test_more_tokenizer_threads_are_advised_only_against_a_few_long_prompts(tmp_path, held, flag):
    blame = {"ids": [*"abcd"], "parts": ["tokenizer_wait"] * 4, "seconds": [held] * 4}
    known = {"request.id": "victim", "request.time.tokenizer_wait": 3.5, "request.time.decode": 0.5}
    known |= {f"request.delayed_by.{key}": it for key, it in blame.items()}
    advice = finding(tmp_path, "preprocessing", span("request", 0, 4, VLLM | known))["advice"]
    assert [each for each in ("--renderer-num-workers", "--api-server-count") if each in advice] == [flag]


@pytest.mark.parametrize(("changes", "severity"), [(1, "note"), (2, "warning")])
def test_a_prompt_that_changes_once_is_only_noted(tmp_path, changes, severity):
    missed = {"request.missed_tokens.diverged": 3000 // changes}
    requests = [span("request", 0, 1, missed | {"request.id": f"req-{n}"}) for n in range(changes)]
    misses = [point("kv_cache.misses", 3000, {"miss.cause": cause}) for cause in ("new", "diverged")]
    assert finding(tmp_path, "prefix-cache", *requests, *misses)["severity"] == severity


@pytest.mark.parametrize(
    ("sizes", "is_capped", "is_sent"), [((5, 6), True, True), ((3, 6), False, True), ((7, 20), True, False)]
)
def test_vllms_batch_is_capped_or_sent_in_advance_only_where_that_helps(tmp_path, sizes, is_capped, is_sent):
    """A cap spares no size below it, and batches of 5 to 20 would pass Dynamo's recompile limit."""
    known = VLLM | {"stage": "serving", "compile.kind": "dynamo", "compile.miss.dimension": "batch"}
    known |= {"compile.miss.warmed_sizes": [1, 2, 4]}
    late = [span("compile", size, size + 1, known | {"compile.miss.size": size}) for size in sizes]
    advice = finding(tmp_path, "late-compile", *late)["advice"]
    assert (f"send {sizes[-1]} requests at once" in advice) == is_sent
    assert ("4 or less (--max-num-seqs)" in advice) == is_capped == ("--" in advice)


@pytest.mark.parametrize(
    ("version", "eager", "is_advised"), [("0.36.0", True, True), ("0.36.0", False, False), ("0.30.0", True, False)]
)
def test_a_late_kernel_is_blamed_on_eager_mode_only_where_that_skips_its_warm_up(tmp_path, version, eager, is_advised):
    start = span("startup", 0, 1, VLLM | {"engine.version": version, "engine.settings": [f"enforce_eager={eager}"]})
    kernel = span("compile", 2, 3, VLLM | {"stage": "serving", "compile.kind": "triton"})
    advice = finding(tmp_path, "late-compile", start, kernel)["advice"]
    assert ("leave out --enforce-eager" in advice, "TRITON_CACHE_DIR" in advice) == (is_advised, True)


def test_a_count_of_long_waits_gives_its_threshold_and_those_that_it_leaves_out(tmp_path):
    waits = [(4.9, 6), (5.5, 6), (7.3, 8), (6.0, 60)]
    requests = [
        span("request", 0, whole, {"request.id": f"r{queued}", "request.time.queue.kv_blocks": queued})
        for queued, whole in waits
    ]
    found = finding(tmp_path, "queueing", *requests)
    assert found["summary"].startswith("2 requests queued for 5 s or more (up to 7.3 s), mostly")
    assert found["evidence"][1] == "That leaves out 1 request that queued for 5 s too, but for under 25% of its time."


def test_fewer_requests_at_once_names_a_limit_that_ends_the_preemptions():
    """The engine allowed 128, and never ran more than 16."""
    recorded = read([SAMPLES / "tuning/short-of-blocks"])
    most = re.search(
        r"at most (\d+) requests at once \(--max-num-seqs, now 128", remedies.remedy(recorded, "preempted")
    )
    predictor, most = Predictor(replayable.of(recorded), 600), int(most[1])
    assert most > 10
    assert predictor.predict({"max_num_seqs": most}).preemptions <= 1 < predictor.backtest.preemptions


@pytest.mark.parametrize(("tokens", "words"), [(700, "in a step to well under 700 ("), (8192, "in a step (")])
def test_a_budget_that_no_step_reached_must_go_under_the_largest_step(tmp_path, tokens, words):
    startup = span("startup", -1, 0, VLLM | {"engine.settings": ["max_num_batched_tokens=8192"]})
    step = span("step", 0, 1, VLLM | {"batch.tokens": tokens, "batch.prefill_tokens": tokens})
    assert words in remedies.remedy(read([write(tmp_path, startup, step)]), "interference")


@pytest.mark.parametrize(
    ("settings", "groups", "named"),
    [
        (["num_blocks=14"], 1, "(num_blocks, now 14)"),
        (["num_blocks=7"], 2, "(num_blocks, for each kind of layer, now 7)"),
        (["num_blocks=99", "num_sectors=14"], 1, "(num_sectors, now 14)"),
    ],
)
def test_the_pool_of_transformers_is_told_as_its_setting_counts_it(tmp_path, settings, groups, named):
    engine = {"engine.name": "transformers"}
    found = finding(
        tmp_path,
        "preemption",
        span("startup", -2, 0, engine | {"engine.settings": settings}),
        span("kv_cache.init", -1, 0, engine | {"kv_cache.blocks": 16, "kv_cache.groups": groups}),
        point("kv_cache.usage", 2, engine | {"tier": "device", "kv_cache.state": "reserved"}),
        span("preemption", 1, 1, engine | {"request.id": "victim"}),
    )
    assert "16 blocks (14 for requests, 2 reserved)" in found["evidence"][0]
    assert named in found["advice"]


@pytest.mark.parametrize(("beside", "engines"), [([], ["torch, unknown"]), ([span("step", 1, 2)], ["made-up, tiny"])])
def test_a_compile_outside_the_engine_is_no_second_engine(tmp_path, beside, engines):
    compile = span("compile", 0, 1, {"engine.name": "torch", "stage": "warmup"})
    compile["attributes"] = [each for each in compile["attributes"] if not each["key"].endswith((".index", ".model"))]
    recorded = read([write(tmp_path, compile, *beside)])
    assert ([*overview.engines(recorded)], len(recorded.compiles)) == (engines, 1)


@pytest.mark.parametrize(("other", "is_by_crash"), [("400", True), ("engine_error", False)])
def test_a_refused_request_does_not_hide_that_the_others_died_in_the_crash(tmp_path, other, is_by_crash):
    errors = {"other": other, "cut-off": "EngineDeadError"}
    requests = [span("request", 0, 2, {"request.id": id, "error.type": error}) for id, error in errors.items()]
    found = finding(tmp_path, "failed-request", span("crash", 2, 2, {"error.type": "killed"}), *requests)
    assert found["advice"].startswith("Start with the crash" if is_by_crash else "Search the engine's log")


@pytest.mark.parametrize(
    ("for_budget", "words"),
    [
        (0, "40% of their time waiting for KV blocks"),
        (1, "50% of their time in the queue, mostly waiting for KV blocks"),
    ],
)
def test_the_whole_queue_does_not_pass_for_the_wait_at_one_limit(tmp_path, for_budget, words):
    spent = {"queue.kv_blocks": 4.0, "queue.token_budget": float(for_budget), "decode": 6.0 - for_budget}
    times = {f"request.time.{part}": seconds / 4 for part, seconds in spent.items()}
    requests = [span("request", at, at + 2.5, times | {"request.id": f"r{at}"}) for at in range(20)]
    served = point("server.event_loop.lag", 0.001, time=25, count=1)
    assert words in finding(tmp_path, "queueing", served, *requests)["summary"]


@pytest.mark.parametrize(
    ("queued", "ttft", "is_advised"), [(3.0, 3.1, True), (0.2, 0.3, False), (1.0, 3.1, False)], ids=str
)
def test_a_long_answer_does_not_hide_the_queue_that_made_its_first_token_late(tmp_path, queued, ttft, is_advised):
    spent = {"queue.batch_slots": queued, "prefill": ttft - queued, "decode": 60 - ttft}
    times = {f"request.time.{part}": seconds for part, seconds in spent.items()}
    whole = span("request", 0, 60, VLLM | times | {"request.id": "long", "request.time_to_first_token": ttft})
    found = explained("long", write(tmp_path, whole, span("request.queue", 0, queued, VLLM, whole)))
    assert ("--max-num-seqs" in (found["advice"] or ""), "slot in the batch" in str(found["explanation"])) == (
        is_advised,
    ) * 2
