"""The public API and outside adapters, through the launcher."""

import re

import pytest

import otel_llm_inference
from e2e.faults.toy import Toy
from support.launching import CHECKOUT, Launch, run_script

EXAMPLE = CHECKOUT / "examples/own_engine.py"
PREEMPTING = """
from opentelemetry import trace
from otel_llm_inference import Engine
engine = Engine("toy", model="m")
engine.set_kv_cache(blocks=8, block_size=4, block_bytes=10, host_blocks=4)
with trace.get_tracer("app").start_as_current_span("caller"):
    engine.add_request("swapped", prompt_tokens=8)
engine.add_request("recomputed", prompt_tokens=8)
engine.set_blocks("swapped", device=[0, 1, 2])
engine.set_blocks("recomputed", device=[0, 3])
with engine.step(prefill={"swapped": 8, "recomputed": 2}, cached={"recomputed": 4}): pass
with engine.step(prefill={"recomputed": 2}, decode=["swapped"]): pass
engine.preempt_request("swapped", swap=True)
engine.set_blocks("swapped", host=[0, 1, 2])
engine.preempt_request("recomputed")
engine.set_blocks("swapped", device=[4, 5, 6])
with engine.step(prefill={"recomputed": 9}, decode=["swapped"]): pass
engine.finish_request("swapped")
try:
    with engine.step(decode=["recomputed"]):
        raise OverflowError
except OverflowError:
    engine.finish_request("recomputed", reason="error")
"""
UNTIDY = """
import copy, pickle
from otel_llm_inference import Engine

class Scalar:  # as a tensor's element is: no int, and equal to nothing else
    def __init__(self, value): self.value = value
    def __index__(self): return self.value
    def __lt__(self, other): return self.value < other

class Table(list):
    def tolist(self): return [each.value for each in self]

engine = Engine("toy", model="m")
engine.set_kv_cache(blocks=Scalar(8), block_size=4, block_bytes=Scalar(10))
with engine.warmup():
    engine.add_request("dummy", prompt_tokens=4)
    engine.set_blocks("dummy", device=[0])
    with engine.step(prefill={"dummy": 4}): pass
    engine.finish_request("dummy")
for _ in range(5):
    engine.finish_request("gone")
for id in "early", "late":
    engine.add_request(id, prompt_tokens=4)
    engine.set_blocks(id, device=Table([Scalar(0)]))
with engine.step(prefill={"early": Scalar(4), "late": 4}):
    engine.finish_request("early")
for _ in range(5):
    with engine.step(decode=["early", "late"]): pass
engine.finish_request("late")
copied = pickle.loads(pickle.dumps(copy.deepcopy(engine)))
copied.add_request("copied", prompt_tokens=1)
copied.finish_request("copied")
"""
OVERLAP = "with engine.step(prefill={'a': 1}), engine.step(prefill={'a': 1}): pass"
ADAPTER = """
import wrapt
from otel_llm_inference import Engine

def adapt(module):
    engine = Engine("outside", model="m")

    def answer(wrapped, instance, args, kwargs):
        engine.add_request("r", prompt_tokens=len(args[0]))
        with engine.step(prefill={"r": len(args[0])}):
            result = wrapped(*args, **kwargs)
        engine.finish_request("r")
        return result

    handle = wrapt.wrap_function_wrapper(module, "answer", answer)
    return lambda: wrapt.unwrap_object(module, "answer", handle)

def broken(module):
    raise RuntimeError("made for another version")
"""
USES_ADAPTER = """
import colorsys, their_engine
from otel_llm_inference import LLMInferenceInstrumentor
original = their_engine.answer.__wrapped__
assert their_engine.answer("abc") == "cba"
LLMInferenceInstrumentor().uninstrument()
assert their_engine.answer is original
"""


def test_the_public_names():
    assert otel_llm_inference.__all__ == [
        "Engine",
        "LLMInferenceInstrumentor",
        "LLMInferenceMetricProducer",
        "__version__",
        "warmup",
        "warmup_phase",
    ]


def test_the_how_tos_example(tmp_path):
    assert EXAMPLE.read_text().partition('"""\n\n')[2] in (CHECKOUT / "docs/own-engine.md").read_text()
    run = Launch(tmp_path, ["python", EXAMPLE]).finish()
    telemetry, requests = run.telemetry, run.telemetry.spans("request")
    held = {id: int(blocks) for id, blocks in re.findall(r"(\w+) held (\d+)", run.output)}
    assert {span["request.id"]: span["request.device_blocks.peak"] for span in requests} == held
    assert [span["gen_ai.usage.output_tokens"] for span in requests] == [5, 5]
    assert telemetry.samples("step.duration") == 5
    above = list(telemetry.ancestors(telemetry.span("warmup.phase", {"phase": "decode", "batch.size": 2})))
    assert above == [telemetry.span("warmup"), telemetry.span("startup", {"engine.name": "toy"})]


def test_with_instrumentation_off_it_does_nothing(tmp_path):
    run = Launch(tmp_path, ["python", EXAMPLE], launcher=False).finish()
    assert run.output == "short held 2 blocks\nlong held 4 blocks\n"
    assert not run.journals.exists()


def test_sharing_swapping_recomputing_and_failing(tmp_path):
    telemetry = run_script(tmp_path, PREEMPTING).telemetry
    swapped, recomputed = telemetry.spans("request")
    assert swapped.parent_id == telemetry.span("caller").id
    assert [swapped[f"request.{kind}_blocks.peak"] for kind in ("device", "shared", "host")] == [3, 1, 3]
    assert (swapped["gen_ai.usage.output_tokens"], swapped["request.recomputed_tokens"]) == (3, 0)
    assert (recomputed["gen_ai.usage.output_tokens"], recomputed["request.recomputed_tokens"]) == (2, 8)
    assert (recomputed["gen_ai.usage.cache_read.input_tokens"], recomputed["error.type"]) == (4, "engine_error")
    assert [point.value for point in telemetry.points("preemptions") + telemetry.points("kv_cache.io")] == [1, 1, 3, 3]
    assert telemetry.span("step", {"error.type": "OverflowError"})["step.number"] == 4


def test_blocks_that_are_gained_for_a_step_that_never_comes_are_reported(tmp_path):
    code = """
engine.add_request("a", prompt_tokens=4)
engine.set_blocks("a", device=[0])
with engine.step(prefill={"a": 4}): pass
engine.set_blocks("a", device=[0, 1])
pause("grown")
engine.set_blocks("a", device=[0, 1, 2])
"""
    with Toy(tmp_path, code) as run:
        run.wait_for(lambda: 2 in [each.value for each in run.telemetry.history("kv_cache.request.usage")], "growth")
        run.release("grown")
        assert run.finish().telemetry.span("request")["request.device_blocks.peak"] == 3


def test_an_untidy_engine_keeps_exact_figures(tmp_path):
    run = run_script(tmp_path, UNTIDY, healthy=False)
    seen, requests = run.telemetry, {span["request.id"]: span for span in run.telemetry.spans("request")}
    outputs = {id: span["gen_ai.usage.output_tokens"] for id, span in requests.items()}
    assert outputs == {"early": 1, "late": 6, "copied": 0}
    assert seen.samples("step.duration") == 6
    assert seen.total("step.tokens", {"phase": "prefill"}) == 8
    assert requests["late"]["request.shared_blocks.peak"] == 1
    assert requests["late"]["engine.index"] != requests["copied"]["engine.index"]
    assert seen.span("startup").end >= seen.span("warmup").end
    assert re.findall(r"WARNING .*] (\w+)\(\)", run.output) == ["finish_request", "step"]
    assert {point["hook.state"] for point in seen.points("hook.status")} == {"active"}


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("engine.finish_request('x')", "request 'x' was not added"),
        ("engine.add_request('x', prompt_tokens='9')", "prompt_tokens must be a whole number"),
        ("with engine.step(decode=['x']): pass", "request 'x' was not added"),
        ("with engine.warmup(), warmup_phase('boot'): pass", "not one of profile, prefill"),
    ],
)
def test_a_mistake_is_logged_once_and_raises_nothing(tmp_path, mistake, cause):
    script = f"from otel_llm_inference import *\nengine = Engine('toy', model='m')\n{mistake}\n{mistake}\n"
    [message] = run_script(tmp_path, script, healthy=False).log
    assert cause in message


def test_steps_that_overlap_are_a_mistake(tmp_path):
    script = "from otel_llm_inference import *\nengine = Engine('toy', model='m')\n"
    script += "engine.add_request('a', prompt_tokens=2)\n" + OVERLAP
    [message] = run_script(tmp_path, script, healthy=False).log
    assert "the step before has not ended" in message


def test_an_outside_package_registers_adapters_and_a_broken_one_fails_alone(tmp_path):
    (tmp_path / "their_engine.py").write_text("def answer(prompt):\n    return prompt[::-1]\n")
    (tmp_path / "their_adapter.py").write_text(ADAPTER)
    (metadata := tmp_path / "their_adapter-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: their-adapter\nVersion: 1\n")
    entries = "[otel_llm_inference.adapters]\ntheir_engine = their_adapter:adapt\ncolorsys = their_adapter:broken\n"
    (metadata / "entry_points.txt").write_text(entries)
    run = run_script(tmp_path, USES_ADAPTER, healthy=False, variables={"PYTHONPATH": tmp_path})
    assert run.telemetry.span("request", {"engine.name": "outside"})["gen_ai.usage.input_tokens"] == 3
    states = {point["hook.name"]: point["hook.state"] for point in run.telemetry.points("hook.status")}
    assert (states["adapter.their_engine"], states["adapter.colorsys"]) == ("active", "failed")
