"""The fixtures of the page's tests."""

import pytest

from support.browser import chromium, visit
from unit.report.reporting import report


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def opened(browser, tmp_path):
    """Writes the page of a source, with any further arguments of `report`, and visits it."""

    def open_page(source, *arguments, **options):
        path = tmp_path / "page.html"
        assert report("--html", path, *arguments, source).exit_code == 0
        return visit(browser, path, **options)

    return open_page
