"""Why something was compiled, in the words of its span's `compile.summary`, the engine's log and the report.

The functions take a compile span's attributes.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from otel_llm_inference.schema import attr
from otel_llm_inference.text import SIZE_GUARD, listed, shortened

MAX_CHANGES = 3
MAX_WARMED_SIZES = 8
_MAX_CHARACTERS = 140
_Attributes = Mapping[str, Any]


def _text(known: _Attributes, key: str) -> str:
    """A value of the wrong type, as a file may have, reads as absent."""
    return value if isinstance(value := known.get(key), str) else ""


def changes(known: _Attributes) -> list[str]:
    """How it differs from the nearest variant apart from a missed size, the most telling first."""
    missed, found = f"{known.get(attr.MISS_DIMENSION)} is ", known.get(attr.COMPILE_CHANGES)
    texts = [each for each in found if each and isinstance(each, str)] if isinstance(found, list | tuple) else []
    return [shortened(each, _MAX_CHARACTERS) for each in texts if not each.startswith(missed)]


def _failed_guard(known: _Attributes) -> str:
    """The nearest variant's. An older recording has only torch's list, with compile ids and lines of source."""
    first = re.sub(r"^\d+/\d+: ", "", _text(known, attr.COMPILE_REASON).partition("\n")[0]).partition("  # ")[0]
    return shortened((_text(known, attr.COMPILE_GUARD) or first).strip(), _MAX_CHARACTERS)


def differences(known: _Attributes) -> list[str]:
    """What set it apart from the variants that there were: its changes, or else the guard that failed."""
    guard = _failed_guard(known)
    return changes(known)[:MAX_CHANGES] or ([f"a guard failed ({guard})"] if guard else [])


def is_for_a_size(known: _Attributes) -> bool:
    """Whether other shapes are all that is known to set it apart, so that padding could spare it."""
    if attr.COMPILE_CHANGES in known:
        return not changes(known)
    return not (guard := _failed_guard(known)) or SIZE_GUARD.search(guard) is not None


def has_cause_besides_size(known: _Attributes) -> bool:
    """Without `compile.guard`, the guard is of any variant, and is no evidence of a second cause."""
    return (attr.COMPILE_GUARD in known or attr.COMPILE_CHANGES in known) and not is_for_a_size(known)


def missed_size(known: _Attributes) -> str:
    """For one compile that has `compile.miss.*`."""
    size, warmed = known[attr.MISS_SIZE], known[attr.MISS_WARMED_SIZES]
    nearest = min(warmed, key=lambda each: abs(each - size))
    how = "beyond the largest warmed," if known[attr.MISS_BEYOND_LARGEST] else "and the nearest warmed is"
    how = "which was warmed, but not with the rest of this shape" if nearest == size else f"{how} {nearest}"
    return f"{known[attr.MISS_DIMENSION]} is {size}, {how}"


def named_sizes(noun: str, sizes: Sequence[int]) -> str:
    return f"{noun}{listed(sizes)}" if noun.endswith("=") else f"{noun}{'s' * (len(sizes) > 1)} {listed(sizes)}"


def missed_sizes(noun: str, sizes: Sequence[int], warmed: Sequence[int]) -> str:
    """For all the compiles that missed in one dimension. Both lists are in order of size."""
    known = (
        ", ".join(map(str, warmed)) if len(warmed) <= MAX_WARMED_SIZES else f"{len(warmed)} sizes up to {warmed[-1]}"
    )
    return f"{named_sizes(noun, sizes)} {'were' if len(sizes) > 1 else 'was'} not warmed (warmed: {known or 'none'})"


def summary(known: _Attributes) -> str:
    """The cause, what led to it and who waited, in one line that can be read without the reference."""
    if attr.MISS_DIMENSION in known:
        causes = [missed_size(known), *(differences(known) if has_cause_besides_size(known) else ())]
    else:
        causes = differences(known)
    return "; ".join([*causes, *_circumstances(known)])


def _circumstances(known: _Attributes) -> Iterator[str]:
    if attr.RECENT_PREEMPTIONS in known:
        ago = known[attr.STEPS_SINCE_PREEMPTION]
        when = {0: "in this step", 1: "in the step before"}.get(ago, f"{ago} steps earlier")
        before = known[attr.SIZE_BEFORE_PREEMPTION]
        yield f"preemptions: {known[attr.RECENT_PREEMPTIONS]} from a batch of {before}, the last {when}"
    if known.get(attr.PADDED_SIZE, 0) > known.get(attr.BATCH_SIZE, 1 << 30):
        yield f"a batch of {known[attr.BATCH_SIZE]} was padded to {known[attr.PADDED_SIZE]}"
    if padding := known.get(attr.PADDING_BLOCKS):
        yield f"padding rows added {padding} block references to {known[attr.BLOCK_REFERENCES] - padding}"
    if attr.REQUESTS_BEHIND in known:
        yield f"requests held up: {known[attr.BATCH_SIZE]} in the step, {known[attr.REQUESTS_BEHIND]} behind it"
