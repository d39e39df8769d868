"""How a signal is declared, and the tables of all that are."""

from dataclasses import dataclass
from typing import Literal

SCOPE = "otel_llm_inference"
# Travels with every span and metric, so a stored recording says how it is to be read.
VERSION = 1
VERSION_KEY = "llm_inference.schema.version"
# The first release sent no `end_mark`, so its absence says nothing there.
MARKS_END_KEY = "llm_inference.schema.marks_end"

_STANDARD_PREFIXES = ("gen_ai.", "code.", "error.", "process.")


@dataclass(frozen=True)
class Attribute:
    """The declaration of an attribute."""

    type: str
    description: str
    values: tuple[str, ...]


@dataclass(frozen=True)
class Span:
    """The declaration of a span."""

    description: str
    attributes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Metric:
    """The declaration of a metric."""

    name: str
    kind: Literal["counter", "up-down counter", "gauge", "histogram"]
    unit: str
    description: str
    attributes: tuple[str, ...]
    buckets: tuple[float, ...]
    needs_producer: bool  # too many series or samples for an SDK instrument


ATTRIBUTES: dict[str, Attribute] = {}
SPANS: dict[str, Span] = {}
METRICS: dict[str, Metric] = {}


def _full(name: str) -> str:
    return name if name.startswith(_STANDARD_PREFIXES) else f"llm_inference.{name}"


def attribute(name: str, type: str, description: str, *values: str) -> str:
    ATTRIBUTES[_full(name)] = Attribute(type, description, values)
    return _full(name)


def span(name: str, description: str, *attributes: str) -> str:
    SPANS[_full(name)] = Span(description, attributes)
    return _full(name)


def metric(
    name: str,
    kind: Literal["counter", "up-down counter", "gauge", "histogram"],
    unit: str,
    description: str,
    *attributes: str,
    buckets: tuple[float, ...] = (),
    needs_producer: bool = False,
) -> Metric:
    METRICS[_full(name)] = Metric(_full(name), kind, unit, description, attributes, buckets, needs_producer)
    return METRICS[_full(name)]
