"""The page's address, its table of requests and its links to them, under a real mouse and keyboard."""

import re

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from support.browser import drag, point_in, visit
from unit.report.reporting import SAMPLES, missing, report, request, section, span, words, write

pytestmark = pytest.mark.engine
AWKWARD = "a b&nth=2#%41+</script><img src=x onerror=alert(1)>"
PREFIX = "gateway-" + "x" * 60
IN_STEP = [f"bench-{at}" for at in range(100, 130)]


def bench(at):
    """Each is slower than the one before, so bench-2 is the last of all those whose ids begin so."""
    known = {"tenant": "team-1" if at % 50 == 0 else "team-10"}
    known |= {7: {"error.type": "500"}, 8: {"request.preemptions": 2}, 9: {"error.type": "engine_error"}}.get(at, {})
    if at in (140, 141, 5):  # two behind the compile's step, and one that had ended before it
        known["request.time.compile"] = 0.5
    return request(f"bench-{at}", 0, 1 + at / 100, 2, known)


def victim(id, start, culprit):
    blame = {"ids": [culprit], "parts": ["interference"], "seconds": [0.2]}
    known = {f"request.delayed_by.{key}": value for key, value in blame.items()}
    return span("request", start, start + 0.3, known | {"request.id": id, "request.time.interference": 0.2})


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    late = {"stage": "serving", "request.ids": [*IN_STEP, "untraced", "early"], "request.ids.omitted": 3}
    source = write(
        folder,
        *map(bench, range(300)),
        span("compile", 1.5, 2, late),
        request(AWKWARD, 0, 0.5, 2, {"tenant": AWKWARD}),
        request(f"{PREFIX}-fine", 10, 10.1, 2),
        request(f"{PREFIX}-refused", 11, 11.2, 2, {"error.type": "engine_error"}),
        request("again", 20, 20.4, 2),
        request("again", 30, 30.6, 2, {"error.type": "engine_error"}),
        request("again", 40, 40.8, 2),
        victim("early", 20, "again"),
        victim("between", 25, "again"),
        span("crash", 50.25, 50.25, {"error.type": "RuntimeError"}),
    )
    assert report("--html", folder / "page.html", source).exit_code == 0
    return folder / "page.html"


@pytest.fixture
def page(browser, path):
    with visit(browser, path) as page:
        yield page


def ids(page):
    return page.locator("#requests td:first-child").all_inner_texts()


def opened_request(page):
    return page.inner_text("#explanation h2") if page.is_visible("#explanation") else None


def focused(page):
    return page.evaluate("document.activeElement.id || document.activeElement.textContent")


def test_back_a_reload_and_a_copied_link_restore_what_was_chosen(page, path):
    page.click("#search")
    page.keyboard.type("ch-29")
    page.get_by_role("button", name="Request", exact=True).click()
    found = ["bench-29", *(f"bench-{at}" for at in range(290, 300))]
    link = page.get_by_role("link", name="bench-290").get_attribute("href")
    page.get_by_role("link", name="bench-290").click()
    page.reload()
    assert (ids(page), page.input_value("#search"), opened_request(page)) == (found, "ch-29", "bench-290 took 3.9 s")
    page.go_back()
    assert (ids(page), opened_request(page)) == (found, None)
    page.go_back()
    assert ids(page) == found[::-1]
    page.go_back()  # all five letters at once
    assert (len(ids(page)), page.input_value("#search"), page.url) == (100, "", path.as_uri())
    page.goto(path.as_uri() + link)
    assert opened_request(page) == "bench-290 took 3.9 s"


def test_the_zoom_survives_a_reload_and_back_undoes_it(page, path):
    shown = "plots.map(({ scales: { x } }) => [x.min, x.max].map(Math.round))"
    whole = page.evaluate(shown)
    drag(page, point_in(page, ".u-over", 200, 40), point_in(page, ".u-over", 400, 40))
    page.wait_for_url(lambda url: "zoom=" in url)
    zoomed = page.evaluate(shown)
    page.reload()
    assert page.evaluate(shown) == zoomed != whole
    page.click("#reset-zoom")
    page.wait_for_url(lambda url: "zoom=" not in url)
    for expected in zoomed, whole:
        page.go_back()
        assert page.evaluate(shown) == expected
    assert page.url == path.as_uri()


def test_outsiders_text_stays_text_in_the_address(page, path):
    page.locator("#tenants").get_by_role("link", name=AWKWARD).click()
    page.click("#requests td a")
    page.reload()
    assert (ids(page), opened_request(page)) == ([AWKWARD], f"{AWKWARD} took 500 ms")
    names = "request", "nth", "search", "outcome", "tenant", "compile", "sort", "order", "page", "zoom"
    for text in '<img src=x>"]', "__proto__", "%E0%A4%A", "-1":
        page.goto(path.as_uri() + "#" + "&".join(f"{name}={text}" for name in names))
        assert "No request on this page has this id." in page.inner_text("#explanation")
        assert (page.inner_text("#found"), page.locator("img").count()) == ("No request matches.", 0)


def test_every_row_can_be_reached_and_a_new_order_starts_at_the_top(page):
    seen = ids(page)
    for _ in range(3):
        page.get_by_role("button", name="Next").click()
        seen += ids(page)
    assert seen[:300] == [f"bench-{at}" for at in reversed(range(300))]
    assert (len(seen), page.inner_text("#found")) == (308, "Requests 301 to 308 of 308.")
    page.fill("#pager input", "2")
    page.keyboard.press("Enter")
    page.reload()
    assert ids(page)[0] == "bench-199"
    page.locator("#requests tbody tr").last.hover()
    scrolled = "document.querySelector('#requests .scroll').scrollTop"
    assert page.evaluate(scrolled) > 0
    page.get_by_role("button", name="Total").click()
    assert (page.evaluate(scrolled), ids(page)[0]) == (0, f"{PREFIX}-fine")


def test_search_and_filters_list_what_was_asked_for(page):
    for text in "bench-2", "BENCH-2":
        page.fill("#search", text)
        assert (ids(page)[:2], page.inner_text("#found")) == (["bench-2", "bench-299"], "Requests 1 to 100 of 111.")
    team = [f"bench-{at}" for at in range(250, -1, -50)]
    page.fill("#search", "Team-1")
    assert ids(page) == team
    page.click("#clear-filters")
    page.get_by_label("Outcome").select_option("failed")
    assert ids(page) == ["bench-9", "bench-7", "again", f"{PREFIX}-refused"]
    assert [each.strip() for each in page.locator("#requests tbody tr:nth-child(2) td").all_inner_texts()[:3]] == [
        *("bench-7", "HTTP 500", "team-10")
    ]
    page.get_by_label("Outcome").select_option("preempted")
    assert ids(page) == ["bench-8"]
    page.get_by_label("Outcome").select_option("completed")
    page.get_by_label("Tenant", exact=True).select_option("team-1")
    page.reload()
    assert (ids(page), page.get_by_label("Tenant", exact=True).input_value()) == (team, "team-1")


def test_the_id_that_a_client_sent_finds_its_request(browser, tmp_path):
    served = [
        request(f"cmpl-bench-{at}-0-ad2dedf1", 0, at, 2, {"gen_ai.response.id": f"cmpl-bench-{at}"}) for at in (2, 26)
    ]
    assert report("--html", tmp_path / "page.html", write(tmp_path, *served)).exit_code == 0
    with visit(browser, tmp_path / "page.html", "#search=Bench-2&request=bench-2") as page:
        assert ids(page) == ["cmpl-bench-2-0-ad2dedf1", "cmpl-bench-26-0-ad2dedf1"]
        assert opened_request(page).startswith("cmpl-bench-2-0-ad2dedf1 took")


def test_a_link_opens_the_request_that_was_meant_and_never_guesses(page):
    _, cut, reused = page.locator(".finding li", has_text="Among them").get_by_role("link").all()
    cut.click()
    assert opened_request(page).startswith(f"{PREFIX}-refused took 200 ms")
    page.keyboard.press("Escape")
    reused.click()
    page.reload()
    assert opened_request(page).startswith("again took 600 ms")
    page.keyboard.press("Escape")
    for id in "early", "between":
        page.fill("#search", id)
        page.click("#requests td a")
        page.click("#explanation .why a")
        if id == "early":
            assert opened_request(page) == "again took 400 ms"
            page.keyboard.press("Escape")
    assert (opened_request(page), ids(page)) == (None, ["again"] * 3)


def test_closing_the_panel_gives_the_focus_back(page):
    page.click("#requests tbody tr:nth-child(3) td:nth-child(2)")
    page.get_by_role("button", name="Close").click()
    assert focused(page) == "bench-297"
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.reload()
    page.keyboard.press("Escape")
    assert (opened_request(page), focused(page)) == (None, "bench-296")
    page.fill("#search", "early")
    page.click("#requests td a")
    page.click("#explanation .why a")
    page.keyboard.press("Escape")
    assert (focused(page), page.input_value("#search")) == ("early", "early")
    x, y = page.evaluate("[plots[0].valToPos(40, 'x'), plots[0].valToPos(0.8, 'y')]")
    page.mouse.click(*point_in(page, "#latencies .u-over", x, y))
    page.wait_for_selector("#explanation[open]")
    assert opened_request(page) == "again took 800 ms"
    page.keyboard.press("Escape")
    assert focused(page) == "latencies"


def test_the_panel_gives_the_parts_and_the_estimates_that_the_command_gives(opened):
    source = SAMPLES / "recording-v2"
    with opened(source) as page:
        ids_with_estimates = 0
        for id in ids(page):
            text = CliRunner().invoke(main, ["explain", id, str(source)]).stdout
            page.locator("#requests").get_by_role("link", name=id).click()
            parts = re.findall(r"(\S+) +[\d.]+ m?s +(\d+%)  (.+)", text)
            shown = [words(each) for each in page.locator("#explanation .with-share").all_inner_texts()]
            assert len(shown) == len(parts) > 1
            for line, (name, share, where) in zip(shown, parts, strict=True):
                assert line.startswith(f"{where} {name} ")
                assert line.endswith(f" {share}")
            estimated = [f"Estimated: {section(text, 'Estimated')}"] if "\nEstimated" in text else []
            assert page.locator("#explanation .estimated").all_inner_texts() == estimated
            ids_with_estimates += len(estimated)
            page.keyboard.press("Escape")
        assert ids_with_estimates


def test_a_crash_has_its_time_and_a_compile_all_its_victims(page, path):
    crash = page.locator(".finding", has_text="The engine crashed")
    when = "It crashed at 2027-01-15 08:00:50.250 UTC, 50.2 s into the recording."
    assert crash.locator("li").all_inner_texts() == [when]
    assert when in words(report("--html", path, path.with_name("made-up.jsonl")).stdout)
    # The only "early" that was traced came long after the compile.
    assert page.locator(".victims a").all_inner_texts() == IN_STEP
    assert not missing(page.inner_text("#compiles details"), "untraced", "3")
    page.locator(".victims a").last.click()
    assert opened_request(page).startswith("bench-129 took")
    page.keyboard.press("Escape")
    page.click(".all-victims a")
    assert ids(page) == ["bench-141", "bench-140", *IN_STEP[::-1]]


def test_start_up_has_a_row_for_the_time_between_its_phases(opened, tmp_path):
    root = span("startup", 0, 10)
    parts = [
        span("model.load", 2, 5, parent=root),
        span("compile", 3, 4, parent=root),
        span("warmup", 6, 10, parent=root),
    ]
    with opened(write(tmp_path, root, *parts)) as page:
        row = page.locator(".startup .span", has_text="unexplained")
        assert row.locator(".number").inner_text() == "3.0 s"
        bars = row.locator("i").evaluate_all("(bars) => bars.map(({ style }) => [style.left, style.width])")
        assert bars == [["0%", "20%"], ["50%", "10%"]]
