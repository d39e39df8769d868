"""The report as one HTML file that needs no network."""

import base64
import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import jinja2
from markupsafe import Markup

from otel_llm_inference.log import printable
from otel_llm_inference.report import wording
from otel_llm_inference.report.analysis import headline, overview, tenants, verdict
from otel_llm_inference.report.analysis.advisor import Advisor
from otel_llm_inference.report.analysis.finding import Finding
from otel_llm_inference.report.errors import CannotReport
from otel_llm_inference.report.gc_pause import without_collections
from otel_llm_inference.report.output.page import charts, load_chart, predictions, rows, tables, waterfall
from otel_llm_inference.report.output.page.links import Links
from otel_llm_inference.report.wording import moment
from otel_llm_inference.version import __version__

NAME = "report.html"
_SIGNATURE = b'<meta name="generator" content="otel-llm-inference'


def default_path(inputs: Sequence[Path]) -> Path | None:
    """In the first folder, or beside the first file. A pipe has no such place."""
    first = inputs[0]
    if first.is_dir():
        return first / NAME
    is_on_disk = first.is_file() and first.absolute().parts[1] not in ("dev", "proc")
    return first.with_name(f"{Path(first.name.removesuffix('.gz')).stem}.report.html") if is_on_disk else None


@without_collections()
def write(path: Path, advisor: Advisor, findings: list[Finding]) -> None:
    """The page is for its owner alone, as the recording is, and replaces only an earlier page."""
    try:
        if path.exists() and not _is_page(path):
            raise CannotReport(f"{path} is not a page of ours, and is left as it is. Give --html another file.")
        with tempfile.TemporaryDirectory(prefix=".report-", dir=path.parent) as folder:
            draft = Path(folder, "page")
            draft.touch(0o600)
            with draft.open("w", encoding="utf-8") as file:
                file.writelines(_pieces(advisor, findings))
            os.replace(draft, path)
    except OSError as error:
        raise CannotReport(f"{path} cannot be written: {error.strerror}. Give --html another file.") from error


def _is_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        head = file.read(512)
    return not head or _SIGNATURE in head


def _pieces(advisor: Advisor, findings: list[Finding]) -> Iterator[str]:
    recorded, judgement = advisor.recorded, advisor.judgement
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    environment.filters |= {"duration": wording.duration, "figure": wording.figure, "printable": printable}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = f"/*!\n{_asset('uplot/LICENSE')}\n*/\n{_asset('uplot/uPlot.iife.min.js')}\n"
    script += "\n".join(
        _asset(name)
        for name in (
            "common.js",
            "address.js",
            "requests.js",
            "table.js",
            "panel.js",
            "charts.js",
            "holders.js",
            "page.js",
        )
    )
    listed = rows.chosen(recorded)
    links = Links(listed)
    return environment.get_template("page.html").generate(
        version=__version__,
        engines=list(dict.fromkeys(overview.engines(recorded))),
        began=moment(recorded.first_time).strftime("%Y-%m-%d %H:%M UTC"),
        verdict=verdict.sentence(recorded, findings, judgement),
        is_healthy=verdict.is_healthy(findings),
        findings=findings,
        named_in=links.named_in,
        warnings=recorded.warnings,
        overview=overview.sections(recorded),
        headline=headline.of(recorded, findings, judgement),
        prefixes=recorded.prefix_cache,
        charts=charts.build(recorded, listed),
        rows=map(Markup, rows.as_json(advisor, listed, links)),
        waterfalls=waterfall.build(recorded),
        startup_count=len(recorded.startups),
        requests=tables.requests(recorded, listed),
        tenants=tenants.table(recorded, judgement, tables.FIRST_ROWS),
        predictions=predictions.build(advisor, findings),
        frame=load_chart,
        rest=tenants.REST,
        compiles=tables.compiles(recorded, links),
        style=Markup(
            _asset("uplot/uPlot.min.css") + _asset("page.css") + _asset("requests.css") + _asset("predictions.css")
        ),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _as_text(value: object) -> object:
    """Beyond HTML's own escaping: control characters, and marks that turn text round, are shown and not obeyed."""
    return wording.printable_lines(value) if type(value) is str else value


def _asset(name: str) -> str:
    return files(__name__).joinpath(f"assets/{name}").read_text("utf-8")
