"""torch.compile with no engine, against torch's own counters and recompile log."""

import re

import pytest

from support.launching import PROGRAMS, Launch

pytestmark = pytest.mark.engine
PROGRAM = PROGRAMS / "torch_compiles.py"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("torch"), ["python", PROGRAM], "vllm").finish()


def compiles(run, function):
    return run.telemetry.spans("compile", {"code.function.name": function})


def test_torch_does_the_same_as_without_us(run, tmp_path):
    assert run.result == Launch(tmp_path, ["python", PROGRAM], "vllm", launcher=False).finish().result


def test_counts_equal_the_backends_calls(run):
    where = {"compile.backend": "backend", "compile.outcome": "compiled"}
    assert len(run.telemetry.spans("compile", where)) == len(run.result["calls"])
    assert run.telemetry.total("compiles", {"stage": "unknown"}) == len(run.telemetry.spans("compile"))
    assert not compiles(run, "untouched")


def test_reasons_equal_torchs_recompile_log(run):
    recompiles = [span for span in run.telemetry.spans("compile") if span.get("compile.reason")]
    # The one that `error_on_recompile` refuses is logged, but torch raises instead of returning its reasons.
    log = [message for message in run.result["log"] if "'second secret'" not in message]
    assert len(recompiles) == len(log) == len(run.result["log"]) - 1
    for span, message in zip(recompiles, log, strict=True):
        assert message.startswith(f"Recompiling function {span['code.function.name']} ")
        if not span["code.function.name"].startswith("prompted"):
            logged = re.findall(r"^ +- (\d+/\d+: .*?) *$", message, re.MULTILINE)
            without_source = [re.sub(r" +#.*(  # \S+:\d+ in \S+).*", r"\1", line) for line in logged]
            without_index = [line.replace("tensors[0]", "tensors[...]") for line in without_source]
            assert span["compile.reason"].splitlines() == without_index


def test_neither_a_guard_nor_an_error_gives_a_prompt_away(run):
    for function in "prompted", "prompted_otherwise", "prompted_by_key":
        assert compiles(run, function)[1]["compile.reason"]
    assert compiles(run, "prompted_aloud")[0].error
    assert compiles(run, "prompted")[2].error
    told = str([(span.attributes, span.error) for span in run.telemetry.all_spans] + run.log)
    assert not re.findall(r".{40}(?:secret|(?<![\w.])7100\d\b)", told)


def test_names_and_shapes_still_explain_a_compile_for_a_prompt(run):
    assert compiles(run, "prompted_by_token")[1]["compile.guard"] == "token == ..."
    assert compiles(run, "prompted_by_tokens")[1]["compile.guard"] == "tokens[...] == ..."
    assert compiles(run, "prompted_by_lookup")[1]["compile.guard"] == "table[...] == ..."
    resized = compiles(run, "prompted_by_tensor")[1]
    assert resized["compile.guard"] == "tensor 'table[...]' size mismatch at index 0. expected 2, actual 3"
    assert (resized["compile.miss.dimension"], resized["compile.miss.size"]) == ("table[...].shape[0]", 3)
    assert compiles(run, "prompted_badly")[0]["error.type"] == "IndexError"
    assert "no kernel for ... (raised at " in compiles(run, "prompted_by_token")[2].error


def test_compiled_modules_can_be_traced_into_one_full_graph(run):
    assert [span["compile.outcome"] for span in compiles(run, "nesting")] == ["compiled"]


def test_a_new_shape_is_set_beside_the_nearest_earlier_one(run):
    last = compiles(run, "resized")[-1]
    assert (last["compile.inputs"], last["compile.nearest"]) == (["(3, 8) float32"], ["(2, 8) float32"])
    assert (last["compile.miss.dimension"], last["compile.miss.size"]) == ("batch.shape[0]", 3)
    assert (last["compile.miss.warmed_sizes"], last["compile.miss.beyond_largest"]) == ([2, 16], False)
    assert [span["compile.id"] for span in compiles(run, "resized")] == ["0/0", "0/1", "0/2", "0/3"]


def test_a_recompile_is_explained_by_the_nearest_variant_and_only_by_what_it_guards(run):
    _, new_flag, new_size = compiles(run, "flagged")
    assert (new_flag["compile.guard"], new_flag.get("compile.miss.size")) == ("flag == False", None)
    assert "flag == True" in new_size["compile.reason"].splitlines()[0]
    assert new_size["compile.guard"].endswith("expected 2, actual 4")
    assert new_flag.get("compile.changes") is new_size.get("compile.changes") is None


def test_the_users_function_is_named_and_not_its_wrapper(run):
    assert compiles(run, "decorated")
    assert compiles(run, "Linear.forward")


def test_a_graph_break_has_its_line(run):
    line = next(at for at, text in enumerate(PROGRAM.read_text().splitlines(), 1) if "breaks here" in text)
    [graph_break] = compiles(run, "branching")[0]["compile.graph_breaks"]
    assert f"torch_compiles.py:{line}: " in graph_break


def test_the_recompile_limit_is_a_lasting_state(run):
    assert [span["compile.outcome"] for span in compiles(run, "limited")] == ["compiled", "compiled", "limit"]
    assert [point["code.function.name"] for point in run.telemetry.points("compile.eager_fallback")] == ["limited"]
    assert any(line.startswith("WARNING") and "recompile limit" in line for line in run.log)


def test_calls_that_raise_at_the_limit_name_it(run):
    refused = [span for span in compiles(run, "limited_whole") if span.error]
    assert [span["compile.limit"] for span in refused] == ["recompile_limit=2"] * run.result["refusals"] != []
    assert compiles(run, "limited")[-1]["compile.limit"] == "recompile_limit=2"
    assert sum(line.startswith("WARNING") and "the call raises" in line for line in run.log) == len(refused)


def test_500_inputs_make_a_small_span(run):
    assert [span.size < 16_000 for span in compiles(run, "wide")] == [True, True]


def test_a_failure(run):
    [span] = compiles(run, "refused")
    assert span["compile.outcome"] == "failed"
    assert "no kernel for this" in span.error


def test_the_parts_add_up_to_the_compile(run):
    for span in compiles(run, "lowered") + compiles(run, "slow"):
        parts = [part for part in run.telemetry.children(span) if not part.name.endswith("running")]
        assert sum(part.end - part.start for part in parts) == span.end - span.start
    assert run.telemetry.children(compiles(run, "lowered")[0], "compile.aot_autograd")
    assert sum(part.seconds for part in run.telemetry.children(compiles(run, "slow")[0], "compile.backend")) >= 6


def test_a_long_compile_is_visible_before_it_ends(run):
    [span] = compiles(run, "slow")
    [notice] = run.telemetry.children(span, "compile.running")
    assert notice["code.function.name"] == "slow"
    assert notice.end < span.end
    assert max(point.value for point in run.telemetry.history("compile.age")) > 1
