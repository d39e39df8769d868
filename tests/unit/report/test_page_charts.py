"""The page's charts: what they draw, and what they do under a real mouse in headless Chromium."""

import json

import pytest

from otel_llm_inference.recording import otlp_json
from otel_llm_inference.report.load import reading
from otel_llm_inference.report.output.page import charts
from support import recorded_launches
from support.browser import drag, point_in
from support.in_memory import decoded
from unit.report.reporting import SAMPLES, missing, point, request, span, write

pytestmark = pytest.mark.engine
HOLDERS, POOL, THROUGHPUT = '[data-tier="0"]', '[data-lines*="active"]', '[data-lines*="output"]'
POSITION = """([chart, time, value]) => {
  const plot = plots.find((each) => each.root.parentElement.matches(chart));
  return [plot.valToPos(time, "x"), plot.valToPos(value, "y")];
}"""
ON_PAPER = "addEventListener('beforeprint', () => { window.printed = plots[0].axes[0].stroke(); })"
LIGHT_LABELS, DARK_LABELS = "rgb(95, 104, 119)", "rgb(152, 162, 179)"
RANGES = "plots.map((plot) => plot.scales.x.max - plot.scales.x.min)"


def at(page, chart, time, value):
    return point_in(page, f"{chart} .u-over", *page.evaluate(POSITION, [chart, time, value]))


def tooltip(page, chart, time, value):
    page.mouse.move(*at(page, chart, time, value))
    return page.inner_text("#tooltip")


def wait_out_double_click(page):
    """The page's clock must be installed."""
    page.clock.fast_forward(page.evaluate("DOUBLE_CLICK_MS"))


def clicked(page, chart, time, value):
    """The id of the request that a click opens, if any."""
    page.mouse.click(*at(page, chart, time, value))
    wait_out_double_click(page)
    if not page.is_visible("#explanation"):
        return None
    id = page.inner_text("#explanation h2 code")
    page.keyboard.press("Escape")
    page.wait_for_selector("#explanation", state="hidden")
    return id


def drawn(source):
    return charts.build(reading.read([source]), [])


def value(chart, line, time):
    return chart["load"][line][int(time / chart["length"] * len(chart["load"]["times"]))]


def launch(name, folder):
    spans, _ = recorded_launches.report(recorded_launches.load(SAMPLES / f"launches/{name}.json.gz"))
    source = folder / "traces.jsonl"
    source.write_text(json.dumps(otlp_json.from_protobuf("traces", decoded(spans, 10**18).SerializeToString())))
    return source


def pool_of(blocks):
    return point("kv_cache.limit", blocks, {"tier": "device"})


def in_use(blocks, time):
    return point("kv_cache.usage", blocks, {"tier": "device", "kv_cache.state": "active"}, time)


def unshared(id, start, end, blocks):
    return request(id, start, end, blocks, {"request.shared_blocks.peak": 0})


def test_real_vllm_has_a_full_pool_at_each_preemption_and_no_output_in_a_compile(opened):
    source = SAMPLES / "recording-v2"
    chart = drawn(source)
    preemptions = [each["start"] for each in chart["marks"] if each["kind"] == "preemption"]
    assert [value(chart, "active", time) for time in preemptions] == [33] * 4  # vLLM never gives out its null block
    tokens = sum(each.output_tokens for each in reading.read([source]).requests)
    assert sum(chart["load"]["output"]) * chart["load"]["times"][1] == pytest.approx(tokens, rel=1e-3)
    with opened(source) as page:
        assert "33 blocks in use" in tooltip(page, POOL, preemptions[0] - 0.003, 10)
        # The engine counted 28 at the end of the step that the compile held up.
        assert "28 blocks in use" in tooltip(page, POOL, 1.0, 10)
        assert tooltip(page, THROUGHPUT, 1.0, 500).splitlines()[1:] == ["0 output tokens/s", "Late compile, 386 ms"]
        assert "shared block counts for each" not in page.inner_text("#timeline")
        page.emulate_media(media="print")
        page.evaluate("document.body.style.width = '760px'")
        assert page.locator("#requests .scroll").evaluate("(box) => box.scrollWidth <= box.clientWidth")


def test_real_sglang_has_a_full_pool_at_its_retraction(tmp_path):
    chart = drawn(launch("sglang-offline", tmp_path))
    (time,) = [each["start"] for each in chart["marks"] if each["kind"] == "preemption"]
    # It counted 925 before, and 818 once the retraction had freed 206.
    assert 1015 <= value(chart, "active", time) <= 1024
    assert 975 <= value(chart, "active", time - 0.08) <= 1024


def test_throughput_follows_real_vllms_steps_through_its_slowdowns(tmp_path):
    chart = drawn(launch("vllm-serve-slowdowns", tmp_path))
    # Eight requests run throughout. A step takes 40 ms, then 190 ms, and three steps take 1.5 s or more.
    assert value(chart, "output", 1.0) == pytest.approx(8 / 0.04, rel=0.1)
    assert value(chart, "output", 5.3) == pytest.approx(8 / 0.19, rel=0.25)
    assert [value(chart, "output", time) for time in (8.5, 11.5, 14.8)] == [0, 0, 0]


def test_only_the_engine_that_stalls_stops_its_output(tmp_path):
    items = [span("stall", 4, 6, {"stall.kind": "step"}), span("stall", 8, 9, {"stall.kind": "server"})]
    for engine in 0, 1:
        whole = request(f"on-{engine}", 0, 10, 1, {"engine.index": engine, "gen_ai.usage.output_tokens": 800})
        items += whole, span("request.decode", 0, 10, {"engine.index": engine}, whole)
    chart = drawn(write(tmp_path, *items))
    assert [value(chart, "output", time) for time in (1, 5, 8.5)] == [100 + 80, 80, 100 + 80]


def test_the_pool_keeps_a_peak_between_readings_and_the_blocks_that_leaked(tmp_path):
    held = unshared("long", 0, 10, 4), unshared("burst", 4, 4.001, 20)
    chart = drawn(write(tmp_path, pool_of(38), *held, in_use(4 + 3, 1), in_use(4 + 3, 9)))
    assert [value(chart, "active", time) for time in (2, 4.0005, 6)] == [7, 27, 7]


def test_a_preemption_by_priority_is_no_full_pool(tmp_path):
    held = request("a", 0, 10, 30), request("b", 0, 10, 30)
    causes = [span("preemption", it, it, {"preemption.cause": cause}) for it, cause in ((3, "priority"), (7, "memory"))]
    chart = drawn(write(tmp_path, pool_of(38), *held, *causes, in_use(32, 1), in_use(32, 9)))
    assert [value(chart, "active", time) for time in (3, 7)] == [32, 38]


def test_a_stack_above_the_pool_is_explained_where_the_engine_does_not_say_what_is_shared(opened, tmp_path):
    # Each has a prompt of 100 blocks in common with the others, and 10 of its own. The third comes between readings.
    held = request("a", 0, 10, 110), request("b", 0, 10, 110), request("c", 4, 6, 110)
    with opened(write(tmp_path, pool_of(200), *held, in_use(120, 1), in_use(120, 9))) as page:
        assert "a shared block counts for each holder" in page.inner_text("#timeline")
        assert not missing(tooltip(page, HOLDERS, 5, 50), "330", "KV blocks", "more than the pool", "shared block")
        assert "130 blocks in use" in tooltip(page, POOL, 5, 50)
        assert "GPU" not in page.inner_text("#timeline")


def test_the_mouse_finds_each_holder_in_its_band_and_zooms(opened, tmp_path):
    held = [unshared(f"r{place}", 0, 10, 20 - 2 * place) for place in range(8)]  # 104 blocks, with r7 on top
    steps = [span("step", *times, {"step.number": it}) for it, times in enumerate([(5, 5.2), (5.01, 5.035)], 1)]
    with opened(write(tmp_path, pool_of(150), *held, *steps)) as page:
        page.clock.install()
        for chart, time, level in (HOLDERS, 2, 30), ("#latencies", 0.02, 10):
            assert tooltip(page, chart, time, level).count("r0") == 1
            page.mouse.dblclick(*at(page, chart, time, level))
            wait_out_double_click(page)
            assert "request" not in page.url.partition("#")[2]

        assert "r7" not in tooltip(page, HOLDERS, 2, 10)
        tooltip(page, HOLDERS, 2, 101)
        assert page.inner_text("#tooltip b") == "r7: 6"
        assert [clicked(page, HOLDERS, 2, level) for level in (10, 30, 101, 130)] == ["r0", "r1", "r7", None]

        # The mouse is nearer in time to the other step, on each of these dots.
        assert not missing(tooltip(page, "#steps", 5.02, 0.2), "Step 1", "200 ms")
        assert not missing(tooltip(page, "#steps", 4.99, 0.025), "Step 2", "25 ms")
        assert "Step" not in tooltip(page, "#steps", 2, 0.2)

        # A hand that slips by two pixels has still clicked.
        x, y = at(page, HOLDERS, 2, 30)
        drag(page, (x, y), (x + 2, y))
        assert page.wait_for_selector("#explanation[open] h2 code").inner_text() == "r1"
        assert set(page.evaluate(RANGES)) == {10}
        page.keyboard.press("Escape")

        def zoom():
            drag(page, at(page, HOLDERS, 1, 30), at(page, HOLDERS, 3, 30))
            page.wait_for_function(f"() => {RANGES}.every((range) => Math.abs(range - 2) < 0.1)")

        assert page.is_disabled("#reset-zoom")
        zoom()
        page.mouse.dblclick(*at(page, HOLDERS, 2, 30))
        page.wait_for_function(f"() => {RANGES}.every((range) => range === 10)")
        wait_out_double_click(page)
        assert not page.is_visible("#explanation")

        zoom()
        page.mouse.click(*at(page, HOLDERS, 2, 30))
        assert page.wait_for_selector("#explanation[open] h2 code").inner_text() == "r1"
        page.keyboard.press("Escape")
        page.click("#theme")
        assert max(page.evaluate(RANGES)) < 3
        page.click("#reset-zoom")
        page.wait_for_function(f"() => {RANGES}.every((range) => range === 10)")
        assert page.is_disabled("#reset-zoom")

        page.evaluate(ON_PAPER)
        page.pdf()
        assert page.evaluate("[printed, plots[0].axes[0].stroke()]") == [LIGHT_LABELS, DARK_LABELS]
        page.reload()
        assert page.evaluate("plots[0].axes[0].stroke()") == DARK_LABELS

        # The charts were drawn for a wide screen, and paper gives the script no time to draw them again.
        page.emulate_media(media="print")
        page.evaluate("document.body.style.width = '700px'")
        for chart in page.locator(".chart").all():
            frame, picture = chart.bounding_box(), chart.locator("canvas").bounding_box()
            assert 600 < picture["width"] <= frame["width"] < 700
            assert 50 < picture["height"] <= frame["height"]


def test_among_ranked_holders_the_mouse_finds_the_one_at_its_height(opened, tmp_path):
    sizes = range(100, 55, -1)
    with opened(write(tmp_path, *(unshared(f"of-{size}", 0, 10, size) for size in reversed(sizes)))) as page:
        page.clock.install()
        for rank in 0, 2, 7, 39:
            level = sum(sizes[:rank]) + sizes[rank] / 2
            tooltip(page, HOLDERS, 2, level)
            assert page.inner_text("#tooltip b") == f"of-{sizes[rank]}: {sizes[rank]}"
            assert clicked(page, HOLDERS, 2, level) == f"of-{sizes[rank]}"
        assert f"5 smaller holders: {sum(sizes[40:])}" in tooltip(page, HOLDERS, 2, sum(sizes[:42]))
        assert clicked(page, HOLDERS, 2, sum(sizes[:42])) is None


def test_a_word_of_a_finding_is_no_link_though_real_sglang_had_a_request_of_that_name(opened, tmp_path):
    with opened(launch("sglang-offline", tmp_path)) as page:
        finding = page.locator(".finding", has_text="had to be computed again")
        assert page.evaluate("rowsById.has('again')")
        assert finding.locator("a").all_inner_texts() == ["crowd-4"]


def test_requests_that_died_with_their_engine_point_to_the_crash_and_draw_no_false_throughput(opened, tmp_path):
    ids = [f"cmpl-b-{at}-0-a3d8e36a" for at in range(20)]
    suspects = {"crash.suspect_steps": [40, 39], "crash.suspect_batches": [", ".join(ids)] * 2}
    items = [span("crash", 2.1, 2.1, suspects | {"error.type": "killed"})]
    for id in ids:  # vLLM's server fails them, and gives no count of their output
        whole = request(id, 0, 2, 4, {"error.type": "EngineDeadError"})
        items += whole, span("request.decode", 0, 2, parent=whole)
    with opened(write(tmp_path, *items)) as page:
        assert page.locator(THROUGHPUT).count() == 0
        assert "leaves out 20 requests" in page.inner_text("#timeline")
        assert page.inner_text(".finding li").endswith(f"Its requests: {', '.join(ids[:9])} and others.")
        assert "crash" in page.locator(".finding", has_text="20 with EngineDeadError").locator(".advice").inner_text()
        page.click("#requests td a")
        assert all("crash" in page.inner_text(f"#explanation {each}") for each in (".why", ".advice"))


def test_steps_that_a_crash_cut_off_are_not_drawn_as_step_times(tmp_path):
    """As after a SIGKILL: one lasts until the death was noticed, and the one behind it takes no time."""
    steps = [
        (1, 0, 0.012, {}),
        (2, 0.012, 0.068, {"error.type": "killed"}),
        (3, 0.068, 0.068, {"error.type": "killed"}),
    ]
    chart = drawn(write(tmp_path, *(span("step", *times, {"step.number": at} | error) for at, *times, error in steps)))
    assert [(seconds, number) for _, seconds, _, number, _ in chart["steps"]] == [(0.012, 1)]
    assert "Step time leaves out 2 steps that failed or never ended." in chart["notes"]
