"""Drives the report's page in headless Chromium.

A page is Playwright's. Its `mouse` and `keyboard` send real events, and it has `reload`, `go_back` and `screenshot`.
"""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright


@contextmanager
def chromium():
    """While it is open, Playwright's event loop runs in this thread, so `asyncio.run` cannot."""
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("There is no chromium on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@contextmanager
def visit(browser, path, fragment="", **options):
    """The page at a path. It must raise nothing, log nothing, open no dialog and fetch only itself."""
    troubles, fetched = [], set()
    with browser.new_context(offline=True, **options) as context:
        page = context.new_page()
        for event in "pageerror", "console", "dialog":
            page.on(event, lambda what: troubles.append(str(what)))
        page.on("request", lambda sent: fetched.add(sent.url.partition("#")[0]))
        page.goto(path.as_uri() + fragment)
        yield page
    assert (troubles, fetched) == ([], {path.as_uri()})


def point_in(page, selector, x, y):
    """Scrolls to an element, and gives the place for `page.mouse` that is x and y pixels from its top left corner."""
    target = page.locator(selector).first
    target.scroll_into_view_if_needed()
    box = target.bounding_box()
    return box["x"] + x, box["y"] + y


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()
