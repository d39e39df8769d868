"""Changes of an engine's settings: how they are written, which the engine takes, and what else they would move."""

import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from otel_llm_inference.report.model.replayable import NotReplayable, Replayable
from otel_llm_inference.report.wording import listed, shortened
from otel_llm_inference.tuning.inputs import Limits
from otel_llm_inference.tuning.replay import MODELLED

Value = int | bool | str
Changes = Mapping[str, Value]  # by the engine's own names

_FORM = re.compile(r"(?:--)?([a-z][a-z0-9_.-]{0,79})\s*=\s*([\w.-]{1,40})", re.ASCII)
_POLICIES = "fcfs", "priority"
# In vLLM the second of each pair can hold the scheduler below the first, and is then the one to change.
_LOWER_LIMITS = {"max_num_seqs": "max_num_active_seqs", "max_num_batched_tokens": "max_num_scheduled_tokens"}
_SLOTS = 1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024
_TOKENS = 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16384
_QUARTERS = 4, 5, 6, 8, 10, 12, 16, 24, 32, 64, 128  # of the pool
_NO_SHARING = "The recording does not show which prompts begin alike"
_LARGEST_GRAPH = 512  # tokens. vLLM captures none larger unless it is told to


class BadSetting(ValueError):
    """A value that the engine would refuse."""


def parse(text: str) -> tuple[str, Value]:
    if not (found := _FORM.fullmatch(text.strip().lower())):
        raise BadSetting(f"{shortened(text)!r} is not like max_num_seqs=256.")
    name, value = found[1].replace("-", "_"), found[2]
    if size := re.fullmatch(r"(\d{1,6})k", value):  # as in vLLM, where 8k is 8,000 and 8K is 8,192
        return name, int(size[1]) * (1024 if text.strip().endswith("K") else 1000)
    return name, int(value) if value.isdecimal() else {"true": True, "false": False}.get(value, value)


def as_flags(changes: Changes) -> str:
    def flag(name: str, value: Value) -> str:
        name = name.replace("_", "-")
        return f"--{name}" if value is True else f"--no-{name}" if value is False else f"--{name} {value}"

    # SGLang's switches have no negative form. Leaving one out is what turns it off.
    return " ".join(
        flag(name, it) for name, it in changes.items() if it is not False or not name.startswith("disable_")
    )


class Settings:
    """The settings of one recording's engine that a replay can change."""

    def __init__(self, source: Replayable) -> None:
        self._source, self._limits = source, source.scenario.limits
        self._recorded = dict(each.partition("=")[::2] for each in source.engine.settings)
        self._fields = dict(MODELLED[self._limits.engine])
        self._ceilings: dict[str, tuple[str, int]] = {}
        for usual, lower in _LOWER_LIMITS.items():
            ceiling = self._recorded.get(usual, "")
            if (
                usual in self._fields
                and ceiling.isdecimal()
                and int(ceiling) > getattr(self._limits, self._fields[usual])
            ):
                self._ceilings[self._fields[usual]] = usual, int(ceiling)
                self._fields[lower] = self._fields.pop(usual)
        self.has_unexplained_hits = not source.knows_sharing and any(it.shared_tokens for it in source.scenario.jobs)
        self._names = {field: name for name, field in reversed(self._fields.items())}

    def normalised(self, changes: Changes) -> Changes:
        """With a switch's 0 or 1 as false or true, since its flag takes no value."""
        switches = {name for name, field in self._fields.items() if type(getattr(self._limits, field)) is bool}
        return {name: bool(it) if name in switches and it in (0, 1) else it for name, it in changes.items()}

    def limits(self, changes: Changes) -> Limits:
        """Raises `BadSetting`, or `NotReplayable` for a change that the recording cannot judge."""
        old = self._limits
        new = replace(old, **{self._field(name): self._read(name, value) for name, value in changes.items()})
        if "chunked_prefill_size" in changes:
            new = replace(new, splits_prompts=True)
        if new.is_async != old.is_async:
            raise NotReplayable("Asynchronous scheduling changes the time of every step, which a replay cannot know.")
        if new.caches_prefixes > old.caches_prefixes:
            raise NotReplayable("With the prefix cache off, the recording does not show which prompts begin alike.")
        if new != old and (refusal := self._refusal(new)):
            raise BadSetting(refusal)
        if new.blocks < old.blocks and new.caches_prefixes and self.has_unexplained_hits:
            raise NotReplayable(f"{_NO_SHARING}, so it cannot say which hits a smaller pool would lose.")
        # These are tuples, since limits are the key under which a replay is kept.
        prefill_graphs = None if new.prefill_graphs is None else tuple(new.prefill_graphs)
        return replace(new, graphs=self._graphs(new.slots), prefill_graphs=prefill_graphs)

    def _field(self, name: str) -> str:
        if name not in self._fields:
            raise NotReplayable(f"A replay does not model {name}. It models {listed(self._fields, 20)}.")
        return self._fields[name]

    def _read(self, name: str, value: Value) -> int:
        field = self._fields[name]
        if name.endswith("policy"):
            if value not in _POLICIES:
                raise BadSetting(f"{name} is {listed(_POLICIES, last=' or ')}.")
            return value == "priority"
        if type(getattr(self._limits, field)) is bool:
            if value not in (True, False):
                raise BadSetting(f"{name} is true or false.")
            return bool(value) != name.startswith("disable_")
        least = 0 if field == "chunk" else 1
        if type(value) is not int or not least <= value < 1 << 31:
            raise BadSetting(f"{name} is a whole number from {least} to {(1 << 31) - 1:,}.")
        if field == "blocks":
            # vLLM keeps one block to itself, and SGLang counts tokens.
            return value - 1 if self._limits.engine == "vllm" else value // self._limits.block_size
        return value

    def _refusal(self, new: Limits) -> str | None:
        if new.engine == "sglang":
            is_whole = new.budget % new.block_size == 0
            return None if is_whole else f"SGLang needs chunked_prefill_size to be a multiple of {new.block_size}."
        longest = int(text) if (text := self._recorded.get("max_model_len", "")).isdecimal() else 0
        for field, (name, ceiling) in self._ceilings.items():
            if getattr(new, field) > ceiling:
                return f"vLLM needs {self._names[field]} to be at most {name} ({ceiling})."
        if new.budget < new.slots:
            return f"vLLM needs {self._names['budget']} ({new.budget}) to be at least its slots ({new.slots})."
        if new.budget < longest and not new.splits_prompts:
            return f"Without chunked prefill, vLLM needs {self._names['budget']} to be at least {longest}."
        if new.chunk > longest > 0:
            return f"vLLM needs {self._names['chunk']} to be at most max_model_len ({longest})."
        if new.blocks < self._limits.blocks and new.blocks * new.block_size < longest:
            return f"vLLM needs the pool to hold one request of max_model_len ({longest} tokens)."
        return None

    def _graphs(self, slots: int) -> tuple[int, ...]:
        """vLLM captures graphs up to twice its slots, at every 8 tokens and from 256 at every 16."""
        old = self._limits
        graphs, top = tuple(old.graphs), min(_LARGEST_GRAPH, 2 * slots * (1 + old.draft_tokens))
        if old.engine != "vllm" or not graphs or slots == old.slots:
            return graphs
        usual = (1, 2, 4, *range(8, 256, 8), *range(256, _LARGEST_GRAPH + 1, 16))
        by_default = tuple(each for each in usual if each <= 2 * old.slots * (1 + old.draft_tokens))
        return tuple(each for each in usual if each <= top) if graphs == by_default else graphs

    def ladders(self) -> dict[str, tuple[int, list[int]]]:
        """For each setting that a search may move: its value now, and the others in the order of their effect."""
        limits, names, found = self._limits, self._names, {}
        for field, values in ("slots", _SLOTS), ("budget", _TOKENS):
            if field in names:
                found[names[field]] = (now := getattr(limits, field)), sorted({*values, now})
        if "chunk" in names and limits.splits_prompts:
            found[names["chunk"]] = limits.chunk, [*sorted({*_TOKENS[:-2], limits.chunk} - {0}), 0]
        if "blocks" in names and (most := self._source.most_blocks or 0) > limits.blocks:
            now, most = self._pool(limits.blocks), self._pool(most)
            found[names["blocks"]] = now, sorted({min(most, now * each // 4) for each in _QUARTERS})
        return found

    def larger_pool(self, factor: int) -> Changes:
        return {self._names["blocks"]: self._pool(self._limits.blocks) * factor} if "blocks" in self._names else {}

    def _pool(self, blocks: int) -> int:
        return blocks + 1 if self._limits.engine == "vllm" else blocks * self._limits.block_size

    def now(self, name: str) -> Value:
        field = self._fields[name]
        value: int = getattr(self._limits, field)
        if name.endswith("policy"):
            return _POLICIES[value]
        if type(value) is bool:
            return value != name.startswith("disable_")
        return self._pool(value) if field == "blocks" else value

    def sharing_caution(self, changes: Changes, load: float, replicas: int) -> str | None:
        """Where prompts' likeness was not recorded, each request keeps the hits that it had."""
        new = self.limits(changes)
        if self._source.knows_sharing or not new.caches_prefixes:
            return None
        if self.has_unexplained_hits and (replicas > 1 or load > 1):
            more = "replicas" if replicas > 1 else "load"
            return f"{_NO_SHARING}, so the replay keeps cache hits that more {more} may lose."
        if new.blocks > self._limits.blocks:
            return f"{_NO_SHARING}, so the replay leaves out any hits that a larger pool would add."
        return None

    def side_effects(self, changes: Changes) -> Iterator[str]:
        old, new = self._limits, self.limits(changes)
        if new.slots > old.slots or new.budget > old.budget:
            yield "A larger step needs more working memory, so the pool may shrink a little. The replay keeps its size."
        if new.slots != old.slots and old.graphs:
            yield "The engine sizes its graphs by its slots, so they and its start-up time change too."
        if new.blocks > (most := self._source.most_blocks or old.blocks):
            known = f"The GPU has memory for {most:,} blocks" if self._source.most_blocks else ""
            yield f"{known or 'The recording does not show memory for more blocks'}, and this takes {new.blocks:,}."
