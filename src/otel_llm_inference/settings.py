"""Every setting, declared and parsed once. Launcher flags and the reference are made from this."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from otel_llm_inference.log import logger

PREFIX = "OTEL_LLM_INFERENCE_"
MAX_CPUS = 8192  # that Linux can be built for


def _setting(default: Any, allowed: str, parse: Callable[[str], Any], description: str) -> Any:
    return field(default=default, metadata={"allowed": allowed, "parse": parse, "description": description})


def _choice(default: str, *others: str, description: str) -> Any:
    choices = (default, *others)
    return _setting(default, ", ".join(choices), lambda text: choices[choices.index(text.lower())], description)


def _switch(description: str, default: bool = False) -> Any:
    return _setting(default, "false, true", lambda text: bool(("false", "true").index(text.lower())), description)


def _whole_number(default: int, lowest: int, highest: int, description: str) -> Any:
    def parse(text: str) -> int:
        if not lowest <= int(text) <= highest:
            raise ValueError(text)
        return int(text)

    return _setting(default, f"a whole number from {lowest} to {highest}", parse, description)


def _seconds(text: str) -> float:
    if not 0 <= float(text) <= 86400:
        raise ValueError(text)
    return float(text)


def _tenant_source(text: str) -> str:
    kind, colon, name = text.partition(":")
    if kind.lower() not in (
        ("header", "baggage") if name.strip() else () if colon else ("off", "user", "lora", "api_key")
    ):
        raise ValueError(text)
    return kind.lower() + colon + name.strip()


def cpu_list(text: str) -> set[int]:
    cpus: set[int] = set()
    for part in text.split(","):
        first, dash, last = part.partition("-")
        lowest, highest = int(first), int(last if dash else first)
        if not lowest <= highest < MAX_CPUS:
            raise ValueError(text)
        cpus.update(range(lowest, highest + 1))
    return cpus


def _cpus(text: str) -> str:
    if text.lower() not in ("auto", "inherit"):
        cpu_list(text)
    return text.lower()


@dataclass(frozen=True)
class Settings:
    """The value of each `OTEL_LLM_INFERENCE_*` variable."""

    step_spans: str = _choice(
        "sampled",
        "all",
        "none",
        description="Which forward steps become spans. `sampled` is two a second, plus steps with a compile, "
        "a preemption, an error or an unusual duration. Metrics count every step regardless.",
    )
    top_requests: int = _whole_number(
        32,
        0,
        500,
        "How many of the largest KV cache holders get their own series; the rest are summed as `other`. "
        "0 keeps request ids out of metrics.",
    )
    tenant: str = _setting(
        "off",
        "off, header:NAME, baggage:KEY, user, lora, api_key",
        _tenant_source,
        "What names a request's tenant. `user` is that field of the body. Of a key, only a digest is recorded.",
    )
    keep_slow_seconds: float = _setting(
        0,
        "seconds, from 0 to 86400",
        _seconds,
        "Trace requests that took at least so long, those that failed, and the worst TTFT of each 10 s, even if the "
        "sampler would not. 0 is off.",
    )
    prefix_analysis: bool = _switch(
        "Give each prefix-cache miss a cause, and project the hits of other pool sizes.", default=True
    )
    device_timing: bool = _switch(
        "Time up to ten of vLLM's steps a second on each rank's GPU, with CUDA events. It has not yet run on a GPU."
    )
    log_requests: bool = _switch("Log one line for each finished request, with its KV blocks and CPU blocks.")
    log_level: str = _choice(
        "info",
        "debug",
        "warning",
        "error",
        "off",
        description="Level of the `otel_llm_inference` logger. `debug` adds the traceback of a failed hook.",
    )
    reporter: str = _choice(
        "process",
        "thread",
        description="Where spans and metrics are built. A thread shares the GIL of the launching process "
        "and ends with it.",
    )
    reporter_cpus: str = _setting(
        "auto",
        "auto, inherit, or a list such as 0-1,8",
        _cpus,
        "Where the reporter process runs. `auto` is the container's CPUs that the engine is not pinned to, if any.",
    )
    stall_seconds: int = _whole_number(
        30, 0, 86400, "How long a step may run, or requests wait with none run, before that is a stall. 0 turns it off."
    )
    blackbox_dir: str = _setting(
        "",
        "a folder",
        os.path.abspath,
        "Where the records of crashes and stalls are kept. The default is `otel-llm-inference.<uid>` in `$TMPDIR`, "
        "or else in `/var/tmp`.",
    )
    history_megabytes: int = _whole_number(
        256,
        0,
        1 << 20,
        "Cap on the history of requests in the black box's folder, earlier launches' included. 0 turns it off.",
    )
    history_hours: int = _whole_number(72, 1, 8760, "How long the history keeps a request, if its cap allows.")
    journal_dir: str = _setting(
        "",
        "a folder",
        os.path.abspath,
        "Where each launch makes its private folder of journals. The default is the black box's folder.",
    )
    journal_megabytes: int = _whole_number(
        8, 1, 1024, "Size of each process's journal. Raise it if `llm_inference.dropped` counts overruns under load."
    )
    dump_dir: str = _setting(
        "",
        "a folder",
        os.path.abspath,
        "Turns the input dump on, and is where it is written. **The dump holds prompts and outputs.**",
    )
    dump_file_megabytes: int = _whole_number(64, 1, 4096, "Size at which the input dump begins a new file.")
    dump_backups: int = _whole_number(4, 1, 10_000, "How many earlier files an engine's input dump keeps.")
    dump_total_megabytes: int = _whole_number(
        2048, 2, 1 << 24, "Cap on all input dumps in the folder, earlier launches' included. The oldest files go first."
    )


VARIABLES = {PREFIX + setting.name.upper(): setting for setting in fields(Settings)}


def read() -> Settings:
    """Parse the environment. A bad variable is reported and unset, so children do not report it again."""
    values = {}
    for variable in [name for name in os.environ if name.startswith(PREFIX)]:
        text = os.environ[variable].strip()
        if not text:
            continue
        setting = VARIABLES.get(variable)
        if setting is None:
            logger.warning("%r is not a setting and is ignored. Settings: %s", variable, ", ".join(VARIABLES))
            del os.environ[variable]
            continue
        try:
            values[setting.name] = setting.metadata["parse"](text)
        except ValueError:
            logger.warning(
                "%s=%r is not valid. Allowed: %s. Using the default, %s.",
                variable,
                text,
                setting.metadata["allowed"],
                str(setting.default).lower(),
            )
            del os.environ[variable]
    return Settings(**values)
