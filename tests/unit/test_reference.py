import runpy

from support.launching import CHECKOUT


def test_the_reference_page_is_current():
    script = runpy.run_path(str(CHECKOUT / "scripts/reference.py"))
    assert script["PAGE"].read_text() == script["render"](), "run scripts/reference.py"
