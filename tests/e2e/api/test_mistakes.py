"""A caller's mistake is logged with its argument's name, and costs no later call anything."""

import re

from support.launching import run_script

START = """
import contextvars, copy, itertools, sys
from otel_llm_inference import Engine, warmup_phase

class Hostile:
    def refuse(self, *_): raise RuntimeError("\\x1b[2J")
    __index__ = __iter__ = __str__ = __repr__ = __bool__ = __eq__ = __hash__ = items = refuse

def inside(context):
    with context: pass

engine = Engine("toy", model="m")
engine.set_kv_cache(blocks=8, block_size=4, block_bytes=10)
"""
EVERY_ARGUMENT = """
for bad in [None, Hostile(), 2**70, 10**5000, -1, 1.5, "ab", [Hostile()], [10**5000], {"x": 2**70}, [["x"]]]:
    for name in "blocks", "block_size", "block_bytes", "host_blocks":
        engine.set_kv_cache(**{"blocks": 9, "block_size": 4, "block_bytes": 10, name: bad})
    with engine.warmup():
        inside(warmup_phase(bad))
        inside(warmup_phase("decode", batch_size=bad, tokens=bad))
    engine.add_request("y", prompt_tokens=bad)
    engine.add_request("x", prompt_tokens=1, max_tokens=bad)
    engine.set_blocks("x", device=bad)
    engine.set_blocks("x", host=bad)
    inside(engine.step(prefill=bad, decode=() if type(bad) is dict else bad, cached=bad))
    engine.preempt_request("x", swap=bad)
    engine.finish_request("x", reason=bad)
    engine.set_blocks(bad)
    engine.preempt_request(bad)
    engine.finish_request(bad)
engine.add_request(Hostile(), prompt_tokens=1)
engine = copy.copy(engine)
engine.add_request("good", prompt_tokens=4, max_tokens=sys.maxsize)
engine.set_blocks("good", device=itertools.count())
engine.set_blocks("good", device=[0, 1])
inside(engine.step(prefill={"good": 4}))
for _ in range(5):
    inside(engine.step(decode=["good", None], cached=None))
engine.finish_request("good")
Engine(Hostile(), model=Hostile(), version=Hostile())
"""
NAMED = {
    "Engine": ["name", "model", "version"],
    "set_kv_cache": ["blocks", "block_size", "block_bytes", "host_blocks"],
    "warmup_phase": ["phase", "batch_size", "tokens"],
    "add_request": ["request_id", "prompt_tokens", "max_tokens"],
    "set_blocks": ["request_id", "device", "host"],
    "step": ["prefill", "decode", "cached"],
    "preempt_request": ["request_id", "swap"],
    "finish_request": ["request_id", "reason"],
}


def blocks_by_state(telemetry):
    return {point["kv_cache.state"]: point.value for point in telemetry.points("kv_cache.usage") if point.value}


def test_no_mistake_in_any_argument_harms_later_calls(tmp_path):
    run = run_script(tmp_path, START + EVERY_ARGUMENT)
    logged = re.findall(r"WARNING .*?] (\w+)\(\): (?:the |a request's id in )?(\w+)", run.output)
    assert sorted(logged) == sorted((call, name) for call, names in NAMED.items() for name in names)
    assert "\x1b" not in run.output
    seen = run.telemetry
    good = seen.span("request", {"request.id": "good"})
    assert (good["gen_ai.usage.output_tokens"], good["request.device_blocks.peak"]) == (6, 2)
    assert (seen.samples("step.duration"), seen.total("step.tokens")) == (6, 9)
    assert len(seen.spans("request", {"request.id": "x"})) == 11
    assert {point.value for point in seen.points("kv_cache.limit")} == {8}


def test_block_numbers_are_names_but_a_pool_holds_only_so_many(tmp_path):
    code = """
for id in "ab":
    engine.add_request(id, prompt_tokens=1)
engine.set_blocks("a", device=range(1, 9))
engine.set_blocks("b", device=range(21))
engine.set_blocks("b", device=[0])
engine.set_blocks("b", device=[7, 8])
engine.finish_request("a")
engine.set_blocks("b", device=[7, 1000, 2**200])
"""
    run = run_script(tmp_path, START + code)
    assert [line.partition("] ")[2].partition(". ")[0] for line in run.log if "WARNING" in line] == [
        "set_blocks(): device would put 21 different blocks in use, in a pool of 8"
    ]
    peaks = {span["request.id"]: span["request.device_blocks.peak"] for span in run.telemetry.spans("request")}
    assert peaks == {"a": 8, "b": 3}
    assert blocks_by_state(run.telemetry) == {"active": 3, "free": 5}


def test_a_pool_shrinks_as_its_blocks_are_given_up(tmp_path):
    code = """
engine.add_request("a", prompt_tokens=1)
engine.set_blocks("a", device=range(8))
engine.set_kv_cache(blocks=4, block_size=4, block_bytes=10)
engine.set_blocks("a", device=range(int(sys.argv[1])))
"""
    for kept, expected in (6, {"active": 6}), (3, {"active": 3, "free": 1}):
        (folder := tmp_path / str(kept)).mkdir()
        assert blocks_by_state(run_script(folder, START + code, kept).telemetry) == expected


def test_steps_that_are_misused_keep_their_counts(tmp_path):
    code = """
engine.add_request("a", prompt_tokens=4)
inside(engine.step(prefill={"a": 0}, cached={"a": 99}))
inside(engine.step(decode=["a", "a"]))
for _ in range(4):
    contextvars.copy_context().run((step := engine.step(decode=["a"])).__enter__)
    step.__exit__(None, None, None)
engine.finish_request("a")
"""
    run = run_script(tmp_path, START + code)
    request = run.telemetry.span("request")
    assert (request["gen_ai.usage.output_tokens"], request["gen_ai.usage.cache_read.input_tokens"]) == (6, 4)
    assert run.telemetry.samples("step.duration") == 6
    assert re.findall(r"step\(\): (\w+ \w+)", run.output) == ["cached gives", "decode names", "it must"]


def test_no_text_of_a_callers_reaches_the_log_unescaped(tmp_path):
    code = """
text = "\\x1b[2J\\n"
engine = Engine(text, model=text, version=text)
engine.add_request(text, prompt_tokens=1)
engine.finish_request(text, reason=text)
engine.finish_request(text)
"""
    run = run_script(tmp_path, START + code, variables={"OTEL_LLM_INFERENCE_LOG_REQUESTS": "true"})
    assert r"request \x1b[2J\n finished (\x1b[2J\n)" in run.output
    assert "\x1b" not in run.output


def test_no_prompt_token_or_credential_reaches_a_span_the_log_or_a_journal(tmp_path):
    code = """
import glob, os
prompt, tokens = "SECRET".lower(), [71000 + 1]
engine = Engine("toy", model=f"https://me:{prompt}@store/model?sig={prompt}")
with contextlib.suppress(OSError), engine.warmup():
    raise OSError(f"cannot warm up on {prompt} {tokens}")
engine.add_request("a", prompt_tokens=tokens)
engine.add_request("a", prompt_tokens=1, max_tokens=prompt)
engine.set_blocks("a", device=prompt)
inside(engine.step(prefill={"a": 1}, decode=tokens))
engine.finish_request("a")
journals = glob.glob(os.environ["OTEL_LLM_INFERENCE_JOURNAL_DIR"] + "/*/*.journal")
print("RESULT", json.dumps([open(path, "rb").read().count(prompt.encode()) for path in journals]))
"""
    run = run_script(tmp_path, "import contextlib, json" + START + code)
    seen = run.telemetry
    assert seen.span("request")["gen_ai.request.model"] == "https://***@store/model?***"
    assert "cannot warm up on ... (raised at " in seen.span("warmup").error
    assert (len(run.warnings), run.result) == (4, [0])
    assert not re.search(r"secret|\b71001", str([(span.attributes, span.error) for span in seen.all_spans] + run.log))
