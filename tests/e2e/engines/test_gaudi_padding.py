"""The Gaudi example: the real vLLM engine core, and a STAND-IN of our own writing for the plugin's runner."""

from collections import Counter
from itertools import chain

import pytest

from support.launching import CHECKOUT, Launch

pytestmark = pytest.mark.engine


def label(shape):
    return "batch={} query={} blocks={}".format(*shape)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gaudi")
    return Launch(folder, ["python", CHECKOUT / "examples/gaudi_padding/overfill.py", folder], "vllm").finish()


@pytest.fixture(scope="module")
def telemetry(run):
    return run.telemetry


@pytest.fixture(scope="module")
def truth(run):
    return run.truth()


@pytest.fixture(scope="module")
def warmed(truth):
    return [call for call in truth["calls"] if call["warmup"]]


@pytest.fixture(scope="module")
def served(truth):
    return [call for call in truth["calls"] if not call["warmup"]]


@pytest.fixture(scope="module")
def miss(served):
    (only,) = [call for call in served if call["compiled"]]
    return only


@pytest.fixture(scope="module")
def stalled(truth, miss):
    return set(truth["batches"][miss["step"] - 1])


@pytest.fixture(scope="module")
def compile(telemetry):
    return telemetry.span("compile")


def test_the_miss_is_a_late_compile_of_another_process_under_its_step(run, telemetry, compile, miss):
    assert run.output.count("was not warmed-up") == 1
    assert (compile["stage"], compile["compile.kind"]) == ("serving", "vendor")
    assert compile["process.pid"] != telemetry.span("scheduler.init")["process.pid"]
    step = telemetry.span("step", {"step.number": miss["step"]})
    assert compile.parent_id == step.id
    assert step.start <= compile.start < compile.end <= step.end
    assert compile.seconds >= 2, "the stand-in's sleep is inside it"
    assert compile["code.stacktrace"].endswith("_execute_model_generic")


def test_a_preemption_shrank_the_batch(telemetry, compile, truth, miss, stalled):
    before = set(truth["batches"][miss["step"] - 2])
    assert (compile["compile.preemptions.batch_size"], compile["batch.size"]) == (len(before), len(stalled))
    assert (len(before), len(stalled)) == (256, 243)
    assert compile["compile.preemptions"] == sum(truth["preemptions"].values())
    preempted = {span.id: span["request.id"] for span in telemetry.spans("preemption")}
    assert set(preempted.values()) == before - stalled
    assert compile.links
    assert set(compile.links) <= preempted.keys()


def test_padding_took_the_shape_beyond_the_largest_bucket(compile, miss, warmed):
    real, padding = (list(chain.from_iterable(miss[rows])) for rows in ("tables", "padding"))
    assert compile["batch.padded_size"] == len(miss["tables"] + miss["padding"])
    assert compile["batch.block_references"] == len(real + padding)
    assert compile["batch.distinct_blocks"] == len(set(real + padding))
    assert compile["batch.padding_blocks"] == len(padding)
    largest = max(call["shape"] for call in warmed)
    assert len(real) <= largest[2] < miss["shape"][2], "without the padding it would have fitted"
    assert (compile["compile.inputs"], compile["compile.nearest"]) == ([label(miss["shape"])], [label(largest)])
    assert (compile["compile.miss.dimension"], compile["compile.miss.size"]) == ("blocks", miss["shape"][2])
    assert compile["compile.miss.beyond_largest"] is True
    assert max(compile["compile.miss.warmed_sizes"]) == largest[2]


def test_each_stalled_request_links_to_the_compile_and_the_rest_are_counted(telemetry, compile, truth, stalled):
    requests = {span.id: span["request.id"] for span in telemetry.spans("request")}
    waits = telemetry.spans("request.compile_wait")
    assert sorted(requests[wait.parent_id] for wait in waits) == sorted(stalled) == sorted(compile["request.ids"])
    assert {(*wait.links, wait.start, wait.end) for wait in waits} == {(compile.id, compile.start, compile.end)}
    assert compile["compile.requests_behind"] == len(set(chain.from_iterable(truth["batches"])) - stalled)


def test_the_summary_that_the_example_quotes_tells_it_all(compile):
    readme = " ".join((CHECKOUT / "examples/gaudi_padding/README.md").read_text().split())
    assert compile["compile.summary"] in readme


def test_warm_up_has_a_phase_for_each_bucket_and_warns_of_the_gap(run, telemetry, truth, warmed, served):
    warmup = telemetry.span("warmup")
    phases = [(span["phase"], span.get("bucket.shape")) for span in telemetry.children(warmup, "warmup.phase")]
    assert phases == [("sampler", None), *((call["family"], label(call["shape"])) for call in warmed)]
    largest, usable = max(call["shape"][2] for call in warmed), truth["blocks"] - 1
    gap = f"decode buckets reach blocks={largest}, but the scheduler may send blocks={usable}"
    assert warmup["warmup.gaps"] == [gap]
    assert sum("WARNING" in line and f"fell in a gap in warm-up: {gap}" in line for line in run.log) == 1
    beyond = sum(call["family"] == "decode" and call["shape"][2] > largest for call in served)
    assert telemetry.total("warmup.gap.steps", {"warmup.gap.reach": "beyond"}) == beyond > 0


@pytest.mark.parametrize("family", ["prefill", "decode"])
def test_bucket_metrics(telemetry, warmed, served, family):
    where, calls = {"bucket.family": family}, [call for call in served if call["family"] == family]
    ready = {label(call["shape"]): call["seconds"] for call in warmed if call["family"] == family}
    uses = Counter(label(call["shape"]) for call in calls)
    assert {point["bucket.state"]: point.value for point in telemetry.points("buckets", where)} == {
        "declared": len(ready),
        "warmed": len(ready),
        "used": len(ready.keys() & uses),
        "unused": len(ready.keys() - uses),
        "missed": len(uses.keys() - ready),
    }
    counted = {
        (each["bucket.shape"], each["bucket.state"]): each.value for each in telemetry.points("bucket.uses", where)
    }
    assert counted == {(shape, "warmed" if shape in ready else "missed"): count for shape, count in uses.items()}
    wasted = sum(call["shape"][0] * call["shape"][1] - call["tokens"] for call in calls)
    assert telemetry.total("step.padding_tokens", where) == wasted
    assert telemetry.total("bucket.unused_time", where) >= sum(ready[shape] for shape in ready.keys() - uses) > 0
