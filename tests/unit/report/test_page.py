"""The page, in headless Chromium."""

import json

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from otel_llm_inference.recording import otlp_json
from otel_llm_inference.schema import attr
from support import recorded_launches
from support.in_memory import decoded
from unit.report.reporting import (
    RECORDING,
    SAMPLES,
    data,
    figures,
    missing,
    point,
    request,
    section,
    span,
    write,
)

pytestmark = pytest.mark.engine
MARKUP = "</script><img src=x onerror=alert(1)>\"'<!--"
GPU = '[data-tier="0"]'
PAINTED = """(canvas) => {
  const pixels = new Uint32Array(canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer);
  return pixels.filter((pixel) => pixel >>> 24 === 255).length / pixels.length;
}"""


def brightness(page):
    return int(page.evaluate("getComputedStyle(document.body).backgroundColor").removeprefix("rgb(").split(",")[0])


def hover(page, chart, share):
    area = page.locator(f"{chart} .u-over")
    area.hover(position={"x": area.bounding_box()["width"] * share, "y": 40})
    return page.inner_text("#tooltip")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_draws_in_both_schemes_and_can_switch(opened, scheme):
    with opened(RECORDING, color_scheme=scheme) as page:
        assert (brightness(page) > 128) == (scheme == "light")
        page.click("#theme")
        assert (brightness(page) > 128) == (scheme == "dark")
        *others, gpu, cpu, steps = (canvas.evaluate(PAINTED) for canvas in page.locator("canvas").all())
        assert len(others) == 4
        assert min(others) > 0
        assert gpu > 0.3
        assert cpu > 0.3
        assert steps > 0


def test_it_has_every_part(opened):
    with opened(RECORDING) as page:
        assert data(RECORDING)["findings"][0]["summary"] in page.inner_text(".finding h3")
        assert page.locator(".startup .track i.compile").count() == 3
        assert page.locator("#compiles details").count() == 5
        compile = page.inner_text("#compiles details[open]")
        for part in "(6, 8) float32", "size mismatch at index 0", "in RigWorker.execute_model":
            assert part in compile
        # In the first step, six prompts of 40 to 65 tokens hold blocks of 32.
        tooltip = hover(page, GPU, 0.06)
        assert not missing(tooltip, "13", "KV", "367 ms")
        assert ["3"] in [figures(line) for line in tooltip.splitlines() if "5-821c149a" in line]
        x, y = page.evaluate("['x', 'y'].map((axis, at) => plots.at(-1).valToPos(data.steps[0][at], axis))")
        page.locator("#steps .u-over").hover(position={"x": x, "y": y})
        assert "1" in figures(page.inner_text("#tooltip"))


def test_zoom_moves_every_chart_and_resets(opened):
    with opened(RECORDING) as page:
        area, ranges = page.locator(".u-over").first, "plots.map((plot) => plot.scales.x.max - plot.scales.x.min)"
        whole = page.evaluate(ranges)
        area.drag_to(area, source_position={"x": 100, "y": 40}, target_position={"x": 300, "y": 40})
        page.wait_for_function(f"() => {ranges}.every((range) => range < {whole[0] / 2})")
        area.dblclick()
        page.wait_for_function(f"() => {ranges}.every((range) => range === {whole[0]})")


def test_the_table_sorts_by_value(opened):
    with opened(RECORDING) as page:
        ids = page.locator("#requests td:first-child")
        page.get_by_role("button", name="Preempted").click()
        assert [id[0] for id in ids.all_inner_texts()[:4]] == ["5", "4", "3", "2"]  # 1.4 s is above 785 ms
        page.get_by_role("button", name="Preempted").click()
        assert ids.last.inner_text()[0] == "5"


def test_it_fits_a_phone(opened):
    with opened(RECORDING, viewport={"width": 390, "height": 800}) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_outsiders_text_stays_text(opened, tmp_path):
    named = {"gen_ai.request.model": MARKUP, "request.id": MARKUP, "request.ids": [MARKUP]}
    late = named | {"stage": "serving", "code.function.name": MARKUP, "code.stacktrace": MARKUP}
    source = write(
        tmp_path, request(MARKUP, 0, 2, 5, named), span("preemption", 1, 1, named), span("compile", 0, 1, late)
    )
    with opened(source) as page:
        assert hover(page, GPU, 0.5).count(MARKUP) == 2  # as a holder, and as preempted
        assert MARKUP in page.title()
        assert page.inner_text("#requests td") == page.inner_text("#compiles pre.stack") == MARKUP
        page.click("#requests td")
        assert MARKUP in page.inner_text("#explanation")
        assert page.locator("img").count() == 0


def test_among_many_requests_each_can_be_found_and_holders_are_ranked(opened, tmp_path):
    requests = [request(f"r{at}", at, at + 10, 2 + at % 5) for at in range(2000)] + [request("slowest", 1000, 1100, 99)]
    with opened(write(tmp_path, *requests)) as page:
        assert page.inner_text("#requests td") == "slowest"
        assert "2,001" in page.inner_text("#found")
        assert not missing(hover(page, GPU, 0.52), "139", "KV", "slowest", "99")
        page.fill("#search", "r1987")
        assert page.locator("#requests td:first-child").all_inner_texts() == ["r1987"]


def test_a_row_a_point_and_an_id_in_a_finding_each_open_the_explanation(opened, tmp_path):
    blame = {"ids": ["whale"], "parts": ["interference"], "seconds": [6.0]}
    frozen = {"request.id": "frozen", "request.time.interference": 6.0, "request.time.decode": 2.0}
    frozen |= {f"request.delayed_by.{key}": value for key, value in blame.items()}
    whale = {"request.id": "whale", "request.time.prefill": 6.0}
    with opened(write(tmp_path, span("request", 0, 8, frozen), span("request", 1, 7, whale))) as page:
        title = page.locator("#explanation h2")
        page.click("#requests tbody tr")
        assert not missing(page.inner_text("#explanation"), "frozen", "75%", "whale")
        page.click("#explanation a")
        assert title.inner_text().startswith("whale took 6.0 s")
        page.keyboard.press("Escape")
        page.locator(".finding a", has_text="frozen").click()
        assert title.inner_text().startswith("frozen took")
        page.keyboard.press("Escape")
        x, y = page.evaluate("[plots[0].valToPos(1, 'x'), plots[0].valToPos(6, 'y')]")
        page.locator("#latencies .u-over").click(position={"x": x, "y": y})
        page.wait_for_selector("#explanation[open]")
        assert title.inner_text().startswith("whale took")


def test_metrics_may_go_on_after_the_last_request(opened, tmp_path):
    usage = [point("kv_cache.usage", 5, {"tier": "device", "kv_cache.state": "active"}, time) for time in (1, 9, 20)]
    with opened(write(tmp_path, request("only", 0, 2, 5), *usage)) as page:
        assert "5 blocks in use" in hover(page, '[data-lines*="active"]', 0.9)


def test_a_stalled_threads_innermost_frame_is_in_view(opened, tmp_path):
    stack = "Process 5 (rank 0)\n Thread 0" + '\n  File "worker.py", line 1 in step' * 14
    with opened(write(tmp_path, span("stall", 0, 30, {"code.stacktrace": stack}))) as page:
        assert page.locator(".finding .stack").evaluate("(box) => box.scrollHeight <= box.clientHeight")


EVERY_PANEL = """() => rows.id.map((id, row) => {
  explain(row);
  const texts = (selector) => [...panel.querySelectorAll(selector)].map((each) => each.textContent).join(" ");
  return { id, heading: texts("h2"), why: texts(".why li"), fix: texts(".advice") };
})"""


def explain(*arguments):
    return CliRunner().invoke(main, ["explain", "--slowest", "1000", *map(str, arguments)]).stdout


def in_terminal(source):
    """Each request's heading, explanation and advice, by its id."""
    found = {}
    for block in explain(source).split("\n\n\n"):
        heading, fix = block.partition("\n")[0], section(block, "Fix") if "\nFix " in block else None
        found[heading.rpartition(" took ")[0]] = heading, section(block, "Why"), fix
    return found


@pytest.mark.parametrize(
    ("launch", "share", "expected"),
    [
        ("vllm-preemptions-and-compiles", 1, ["It was preempted", "which cost it"]),
        ("vllm-preemptions-and-compiles", 0.5, ["It had not finished"]),  # its processes end under load
        ("vllm-paced", 1, ["It spent"]),
        ("vllm-serve-every-wait", 1, ["It held up"]),
        ("scripted-leases", 1, ["node kept"]),
    ],
)
def test_the_span_the_terminal_and_the_page_agree_on_every_request(opened, tmp_path, launch, share, expected):
    records = recorded_launches.load(SAMPLES / f"launches/{launch}.json.gz")
    spans, _ = recorded_launches.report(records[: round(len(records) * share)])
    source = tmp_path / "traces.jsonl"
    source.write_text(json.dumps(otlp_json.from_protobuf("traces", decoded(spans, 10**18).SerializeToString())))
    requests = [dict(each.attributes) for each in spans if each.name == "llm_inference.request"]
    in_spans = {each[attr.REQUEST_ID]: each.get(attr.EXPLANATION, "") for each in requests}
    # Each half of a joined request has a span of its own, which knows nothing of the other.
    in_spans |= {each[attr.REQUEST_ID]: "" for each in requests if each.get(attr.PREFILL_ID) in in_spans}
    terminal = in_terminal(source)
    in_json = {each["id"]: each for each in json.loads(explain("--json", source))["requests"]}
    with opened(source) as page:
        panels = page.evaluate(EVERY_PANEL)
    assert {each["id"] for each in panels} == terminal.keys() == in_json.keys()
    for panel in panels:
        id = panel["id"]
        heading, why, fix = terminal[id]
        assert panel["heading"].startswith(heading)
        assert panel["why"] == why == " ".join(in_json[id]["explanation"])
        assert (panel["fix"].removeprefix("Fix: ") or None) == fix == in_json[id]["advice"]
        assert in_spans[id] in why
    assert any(in_spans.values())
    assert [each for each in expected if not any(each in panel["why"] for panel in panels)] == []


def test_the_advice_is_for_that_request_and_not_for_the_whole_run(opened, tmp_path):
    for_a_slot = span("request", 0, 9, {"request.id": "slot", "request.time.queue.batch_slots": 9.0})
    for_blocks = span("request", 0, 5, {"request.id": "blocks", "request.time.queue.kv_blocks": 5.0})
    with opened(source := write(tmp_path, for_a_slot, for_blocks)) as page:
        page.click("#requests tbody tr")
        assert page.inner_text("#explanation .advice") == "Fix: Allow a larger batch, or add a replica. [untested]"
    assert in_terminal(source)["slot"][2] == "Allow a larger batch, or add a replica. [untested]"
