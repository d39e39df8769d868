"""Finds the attributes whose numbers we cannot have sent: of the wrong type, negative, or too large."""

import math
from typing import Annotated, Any

import msgspec

from otel_llm_inference.report.model.telemetry import Attributes
from otel_llm_inference.schema import attr, registry

# OTLP allows NaN and infinities. No figure of ours is one, and JSON could not carry it on.
HUGE = float(1 << 63)
_NUMBER_TYPES: dict[str, set[type]] = {"int": {int}, "double": {int, float}}
# An engine may use -1 for "none" in these. Every other number is a count or a length of time.
_SIGNED = {
    *(attr.CLOCK_STEP, attr.ENGINE_INDEX, attr.DATA_PARALLEL_RANK, attr.RANK, attr.LINE, attr.MAX_TOKENS),
    *(attr.STEP_NUMBER, attr.FIRST_STEP, attr.LAST_STEP, attr.TIMELINE_SECONDS, attr.DELAYED_BY_RANKS),
    *(attr.PRIORITY, attr.PROMPT_LENGTHS),
}
_TYPES = {name: _NUMBER_TYPES.get(each.type.removesuffix("[]")) for name, each in registry.ATTRIBUTES.items()}
_ARRAYS = {name: types for name, types in _TYPES.items() if types and registry.ATTRIBUTES[name].type.endswith("[]")}
_NUMBERS = {name: types for name, types in _TYPES.items() if types and name not in _ARRAYS}


def _plainly_possible(name: str) -> Any:
    """A type for the attribute that is no wider than what `impossible` allows."""
    kind, most = float if float in (_TYPES[name] or ()) else int, 1 << 62
    number: Any = Annotated[kind, msgspec.Meta(ge=-most if name in _SIGNED else 0, le=most)]
    return tuple[number, ...] if name in _ARRAYS else number


_NAMES = {f"number_{at}": name for at, name in enumerate([*_NUMBERS, *_ARRAYS])}
_Possible = msgspec.defstruct(
    "_Possible", [(field, _plainly_possible(name), None) for field, name in _NAMES.items()], rename=_NAMES, gc=False
)


def impossible(attributes: Attributes) -> list[str]:
    """Nearly all spans have none, which msgspec can tell several times sooner than a loop."""
    try:
        msgspec.convert(attributes, _Possible)
        return []
    except (msgspec.ValidationError, ValueError):
        return [key for key, value in attributes.items() if not _is_possible(key, value)]


def _is_possible(key: str, value: Any) -> bool:
    if key in _NUMBERS:
        return type(value) in _NUMBERS[key] and (-HUGE if key in _SIGNED else 0) <= value <= HUGE
    if key in _ARRAYS:
        is_typed = type(value) is tuple and _ARRAYS[key].issuperset(map(type, value))
        return is_typed and (key in _SIGNED or min(value, default=0) >= 0) and math.isfinite(sum(value))
    return True
