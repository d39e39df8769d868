"""The kinds of panel and the links that all dashboards share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import promql
from colours import named
from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model

from otel_llm_inference.schema.registry import Metric

PROMETHEUS = options.DataSourceRef("prometheus", "prometheus")
JAEGER = "http://localhost:16686"
# Newer releases of Grafana's URL sanitizer decode a whole link, which would undo `percentencode`, unless it has an
# escape that is not UTF-8. This one is in the fragment, which no server gets.
_KEEP_ENCODED = "#%FF"

Style = Mapping[str, object]


def fixed(colour: str) -> Style:
    return {"color": {"mode": "fixed", "fixedColor": colour}}


def line(colour: str, dashed: bool = False) -> Style:
    """A plain line over a stack, and no part of it."""
    return {
        **fixed(colour),
        "custom.stacking": {"mode": "none"},
        "custom.fillOpacity": 0,
        "custom.lineWidth": 2,
        "custom.lineStyle": {"fill": "dash", "dash": [10, 10]} if dashed else {"fill": "solid"},
    }


def of_series(attribute: str) -> str:
    """A label's value, in a link's title."""
    return "${__field.labels." + promql.label(attribute) + "}"


def with_service(*attributes: str) -> str:
    """The legend of a query that keeps services apart, as it must if it links to Jaeger."""
    return f"{promql.legend(*attributes)} ({promql.legend(promql.SERVICE)})"


def jaeger_search(title: str, operation: str | None, tags: Mapping[str, str]) -> Style:
    """Links a series to the traces whose tags equal its labels.

    Jaeger's `tag=key:value` needs no JSON, so percent-encoding alone keeps any request id a value. In a time series
    Grafana offers the link of the nearest point, not of the area under the pointer, so stacked bands get none.
    """

    def value(label: str) -> str:
        return "${__field.labels." + promql.label(label) + ":percentencode}"

    parameters = [f"service={value(promql.SERVICE)}", *([f"operation={operation}"] if operation else [])]
    parameters += [f"tag={tag}:{value(label)}" for tag, label in tags.items()]
    url = f"{JAEGER}/search?{'&'.join(parameters)}{_KEEP_ENCODED}"
    return {"links": [{"title": title, "url": url, "targetBlank": True}]}


@dataclass(frozen=True)
class Query:
    expression: str
    legend: str = ""
    style: Style | None = None  # applied by query, never by name: a request may be called anything
    exemplars: bool = False


def _properties(style: Style) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(key, value) for key, value in style.items()]


def _fill(panel: Any, title: str, description: str, unit: str, queries: Sequence[Query], instant: bool) -> Any:
    panel.title(title).description(description).unit(unit).datasource(PROMETHEUS).min(0)
    for ref, query in zip("ABCDEFGH", queries, strict=False):
        target = prometheus.Dataquery().ref_id(ref).datasource(PROMETHEUS).expr(query.expression)
        target.legend_format(query.legend or title).exemplar(query.exemplars)
        panel.with_target(target.instant() if instant else target.range())
        if query.style:
            panel.override_by_query(ref, _properties(query.style))
    return panel


def _colour(panel: Any, colours: Mapping[str, str] | None) -> Any:
    for name, colour in (colours or {}).items():
        # The name may have its service after it.
        panel.override_by_regexp(rf"/^{re.escape(name)}( \(.*\))?$/", _properties(fixed(colour)))
    return panel


def in_words(panel: Any, words: Mapping[str, str]) -> Any:
    """Shows these words in place of the series' names. Overrides by name that come later would no longer match."""
    for name, text in words.items():
        panel.override_by_name(name, _properties({"displayName": text}))
    return panel


def _last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"]).values(False)


def figure(
    title: str, description: str, unit: str, expression: str, limits: Mapping[float, str] | None = None
) -> stat.Panel:
    """One number. It takes a colour only from `limits`, so that colour in the top row means trouble."""
    steps = [model.Threshold(None, "text"), *(model.Threshold(*limit) for limit in (limits or {}).items())]
    panel = stat.Panel().span(4).height(3).graph_mode(options.BigValueGraphMode.NONE).reduce_options(_last_value())
    panel.thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)).no_value("n/a")
    panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
    return _fill(panel, title, description, unit, [Query(expression)], instant=True)


def chart(
    title: str,
    description: str,
    unit: str,
    *queries: Query,
    colours: Mapping[str, str] | None = None,
    stacked: bool = False,
    empty: str = "No data",
) -> timeseries.Panel:
    panel = timeseries.Panel().span(8).height(8).no_value(empty).line_width(1).fill_opacity(60 if stacked else 0)
    panel.legend(common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST))
    panel.tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING))
    panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
    if stacked:
        panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
        panel.line_interpolation(options.LineInterpolation.STEP_AFTER).show_points(options.VisibilityMode.NEVER)
    return _colour(_fill(panel, title, description, unit, queries, instant=False), colours)


def events(title: str, description: str, *queries: Query, **settings: Any) -> timeseries.Panel:
    """Counts of rare things, one bar an interval."""
    panel = chart(title, description, "none", *queries, stacked=True, **settings)
    return panel.draw_style(options.GraphDrawStyle.BARS).fill_opacity(100).decimals(0).max_data_points(120)


def spread(title: str, description: str, unit: str, histogram: Metric, *matchers: str) -> timeseries.Panel:
    """Percentiles, with exemplars. Grafana fetches those for only the first query on a metric."""
    buckets = promql.rate(promql.select(histogram, *matchers, part="_bucket"))
    queries = [Query(promql.quantile(at / 100, buckets), f"p{at}", exemplars=at == 99) for at in (99, 95, 50)]
    return chart(title, description, unit, *queries, colours=named(*(query.legend for query in queries)))


def ranking(
    title: str,
    description: str,
    unit: str,
    bars: Query | list[Query],
    colour: str,
    empty: str,
    colours: Mapping[str, str] | None = None,
) -> bargauge.Panel:
    queries = bars if isinstance(bars, list) else [bars]
    panel = bargauge.Panel().span(8).height(8).no_value(empty).reduce_options(_last_value())
    panel.orientation(options.VizOrientation.HORIZONTAL).display_mode(options.BarGaugeDisplayMode.BASIC)
    panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(colour))
    panel.sizing(options.BarGaugeSizing.MANUAL).min_viz_height(16).max_viz_height(32)
    panel.name_placement(options.BarGaugeNamePlacement.LEFT)
    # Without a default display name, a lone bar is drawn with no name at all. But Grafana would replace the variables
    # in a display name twice, and so those in a request's id too. Each bar therefore unsets it, and shows its legend.
    panel.display_name(re.sub(r"\{\{(\w+)\}\}", r"${__field.labels.\1}", queries[0].legend))
    panel.override_by_field_type("number", [model.DynamicConfigValue("displayName")])
    return _colour(_fill(panel, title, description, unit, queries, instant=True), colours)
