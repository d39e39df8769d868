"""Writes the Grafana dashboards from the schema: python scripts/dashboards [FOLDER]"""

import json
import sys
from pathlib import Path

import compiles
import kv_cache
import promql
import request_time
import serving
from colours import HARM
from grafana_foundation_sdk.builders import dashboard, prometheus
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model
from panels import PROMETHEUS

from otel_llm_inference.schema import attr, metric

TAG = "llm-inference"
# The KV cache has a series for each request, so its range is the shortest.
DASHBOARDS = {
    "kv-cache": ("KV cache", kv_cache, "now-5m"),
    "compiles": ("Warm-up and compiles", compiles, "now-30m"),
    "serving": ("Serving", serving, "now-15m"),
    "request-time": ("Request time and tenants", request_time, "now-15m"),
}


def variables() -> list[dashboard.QueryVariable]:
    """Each narrows the next. Every engine has the compile counter from the start."""
    made, chosen = [], []
    for name, label in ("service", promql.SERVICE), ("model", promql.label(attr.MODEL)), ("instance", promql.INSTANCE):
        query = f"label_values({promql.name(metric.COMPILES)}{{{', '.join(chosen)}}}, {label})"
        variable = dashboard.QueryVariable(name).label(name.capitalize()).datasource(PROMETHEUS).query(query)
        variable.multi(True).include_all(True).all_value(".*").current(model.VariableOption(True, "All", "$__all"))
        variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED).sort(model.VariableSort.ALPHABETICAL_ASC)
        made.append(variable)
        chosen.append(f'{label}=~"${name}"')
    return made


def late_compiles() -> dashboard.AnnotationQuery:
    counts = promql.count_in("$__interval", promql.select(metric.COMPILES, compiles.LATE))
    target = prometheus.Dataquery().ref_id("Anno").expr(promql.total(counts, attr.COMPILE_KIND) + " > 0").interval("5s")
    annotation = dashboard.AnnotationQuery().name("Compiles after warm-up").datasource(PROMETHEUS).enable(True)
    # Grafana reads an annotation's text as HTML, so only a label with fixed values goes into it.
    text = promql.legend(attr.COMPILE_KIND)
    return annotation.icon_color(HARM).target(target).title_format("Compile after warm-up").text_format(text)


def render(name: str) -> str:
    title, subject, since = DASHBOARDS[name]
    board = dashboard.Dashboard(f"LLM inference: {title}").uid(f"{TAG}-{name}").description(subject.__doc__)
    board.tags([TAG]).time(since, "now").refresh("5s").tooltip(model.DashboardCursorSync.CROSSHAIR).readonly()
    others = dashboard.DashboardLink("Dashboards").type(model.DashboardLinkType.DASHBOARDS).tags([TAG])
    board.link(others.include_vars(True).keep_time(True)).variables(variables()).annotation(late_compiles())
    for number, panel in enumerate(subject.PANELS, 1):
        (board.with_row if isinstance(panel, dashboard.Row) else board.with_panel)(panel.id(number))
    built = board.build()
    for variable in built.templating.list_val:
        variable.auto = variable.auto_min = variable.auto_count = None  # the SDK's defaults are not in the schema
    for control in *built.links, *built.annotations.list_val:
        control.placement = None  # the SDK's default hides them in a menu
    return json.dumps(built, cls=JSONEncoder, indent=1, sort_keys=True) + "\n"


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[2] / "dashboards"
    for each in DASHBOARDS:
        (folder / f"{each}.json").write_text(render(each))
