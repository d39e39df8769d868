"""The schema's signals as Prometheus names them, and the queries that the dashboards share."""

import re

from otel_llm_inference.schema import attr, registry
from otel_llm_inference.schema.registry import Metric

SERVICE, INSTANCE = "service_name", "instance"
_LONGEST_GAP = "1h"  # in an engine's samples: as long as the Collector retries
_UNIT_SUFFIXES = {"s": "_seconds", "By": "_bytes", "1": "_ratio"}


def label(attribute: str) -> str:
    return attribute.replace(".", "_")


def name(metric: Metric) -> str:
    return label(metric.name) + _UNIT_SUFFIXES.get(metric.unit, "") + ("_total" if metric.kind == "counter" else "")


def legend(*attributes: str) -> str:
    return " ".join("{{" + label(each) + "}}" for each in attributes)


def equals(attribute: str, *values: str) -> str:
    unknown = set(values) - set(registry.ATTRIBUTES[attribute].values)
    if unknown:
        raise ValueError(f"{attribute} is never {unknown}")
    return f'{label(attribute)}=~"{"|".join(values)}"'


def select(metric: Metric, *matchers: str, part: str = "", has_model: bool = True) -> str:
    """The series that the dashboard's variables choose. `part` is a histogram's `_bucket`, `_sum` or `_count`."""
    model = [f'{label(attr.MODEL)}=~"$model"'] if has_model else []
    chosen = [f'{SERVICE}=~"$service"', *model, f'{INSTANCE}=~"$instance"', *matchers]
    return f"{name(metric)}{part}{{{', '.join(chosen)}}}"


def total(expression: str, *by: str) -> str:
    return f"sum by ({', '.join(map(label, by))}) ({expression})" if by else f"sum({expression})"


def rate(series: str) -> str:
    return f"rate({series}[$__rate_interval])"


def count_in(window: str, series: str) -> str:
    """A counter's last value less its value before the window, in PromQL that every server parses.

    `increase` extrapolates, so that two compiles read as 2.3, and misses what came with a series' first sample. It
    serves only where the counter was reset inside the window. With no value before it, or a higher one, the counter
    began from 0.
    """
    inside = f"{series}[{window}]"
    estimate = f"increase({inside})" if re.match(r"\w+_seconds_(total|sum)", series) else f"round(increase({inside}))"
    before = f"last_over_time({series}[{_LONGEST_GAP}] offset {window}) <= min_over_time({inside})"
    last = f"last_over_time({inside})"
    return f"(({estimate} and resets({inside}) > 0) or {last} - ({before}) or {last} + 0)"


def last_in_range(series: str) -> str:
    """What an engine last said, though it may have ended since."""
    return f"last_over_time({series}[$__range])"


def in_latest_export(metric: Metric, *matchers: str) -> str:
    """Prometheus repeats a pushed series' last sample, so finished requests are told by their older timestamp."""
    chosen = select(metric, *matchers)
    latest = f"max by (job, {INSTANCE}) (timestamp({select(metric)}))"
    return f"({chosen} and timestamp({chosen}) == on (job, {INSTANCE}) group_left () {latest})"


def quantile(share: float, buckets: str, *by: str) -> str:
    # A quiet interval gives NaN, and the comparison turns that into a gap.
    return f"histogram_quantile({share}, {total(buckets, 'le', *by)}) >= 0"
