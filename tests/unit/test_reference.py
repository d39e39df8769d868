import runpy

from otel_llm_inference import settings
from otel_llm_inference.schema import registry
from support.launching import CHECKOUT


def test_the_reference_page_is_current():
    script = runpy.run_path(str(CHECKOUT / "scripts/reference.py"))
    assert script["PAGE"].read_text() == script["render"](), "run scripts/reference.py"


def test_every_name_can_be_found_in_it():
    page = (CHECKOUT / "docs/reference.md").read_text()
    names = *settings.VARIABLES, *registry.SPANS, *registry.METRICS, *registry.ATTRIBUTES
    assert [name for name in names if f"`{name.removeprefix('llm_inference.')}`" not in page] == []
