"""A replay from end to end: the child's orders, and the verdict."""

import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from otel_llm_inference import device_faults
from otel_llm_inference.dump.replay import allowed, plan
from otel_llm_inference.dump.replay.plan import CannotReplay, Plan, Stretch
from otel_llm_inference.dump.replay.supervisor import Outcome, supervise
from otel_llm_inference.settings import PREFIX

MATCHED, DIFFERED, ENGINE_FAILED = 0, 1, 3
_VARIABLES = {
    "PYTHONSAFEPATH": "1",  # or a module in the current folder, where a dump may have been unpacked, is imported
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    PREFIX + "DUMP_DIR": "",  # a dump of the replay could push out the one that is being read
}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_USE_MODELSCOPE": "false"}


def replay(path: Path, model: str | None, overrides: dict[str, Any], seconds: float, say: Callable[[str], None]) -> int:
    made = plan.make(path)
    header, stretch = made.dump.header, made.stretch
    job = orders(made, model, overrides)
    say(f"Replaying steps {stretch.first_step} to {stretch.last_step} of {header['engine']} with {job['model']}.")
    for remark in made.remarks:
        say(remark)
    recorded = header["settings"]
    left_out = {name for name in recorded if recorded[name]}.union(header["unrecorded"]).difference(
        job["settings"], overrides
    )
    if left_out:
        say(f"Settings that are not taken from the dump: {', '.join(sorted(left_out))[:600]}. --set gives one.")
    if find_spec(header["engine"]) is None:
        raise CannotReplay(f"{header['engine']} is not installed for {sys.executable}")
    environment = os.environ | _VARIABLES | ({} if job["is_trusted"] else _OFFLINE)
    outcome = supervise([sys.executable, "-m", "otel_llm_inference.dump.replay.child"], job, environment, seconds)
    progress = outcome.progress
    if progress.stage == "starting":
        hint = "" if job["is_trusted"] else ". A model that only the dump names is never downloaded: see --model"
        raise CannotReplay(f"the engine did not start: it {_fate(outcome)}{hint}")
    if progress.is_refusal:
        raise CannotReplay(f"the engine refused a request of the dump: it {_fate(outcome)}")
    if progress.engine_version != header["engine_version"]:
        say(f"The dump is of version {header['engine_version'][:100]}, and this is {progress.engine_version}.")
    return verdict(stretch, outcome, say)


def orders(made: Plan, model: str | None, overrides: dict[str, Any]) -> dict[str, Any]:
    header, stretch = made.dump.header, made.stretch
    settings = allowed.only(allowed.SETTINGS[header["engine"]], header["settings"])
    if model is not None:
        settings.pop("revision", None)  # it belongs to the other model, or lets the dump choose what is downloaded
    return {
        "engine": header["engine"],
        "model": allowed.model(header["model"]) if model is None else model,
        "is_trusted": model is not None,
        "settings": {name: value for name, value in (settings | overrides).items() if value is not None},
        "files": [(number, str(file)) for number, file in made.dump.files.items()],
        "start": stretch.start,
        "events": stretch.events,
        "first_step": stretch.first_step,
        "steps": stretch.steps + (stretch.failure is not None and not stretch.unfinished),
    }


def verdict(stretch: Stretch, outcome: Outcome, say: Callable[[str], None]) -> int:
    progress = outcome.progress
    if progress.batches_differing:
        first = progress.first_batch_difference
        say(f"Batches: {progress.batches_differing} of {progress.steps} differed, first in {first}.")
    else:
        say(f"Batches: all {progress.steps} matched." if progress.steps else "Batches: none was run.")
    if progress.requests_differing:
        say(f"Greedy outputs: {progress.requests_differing} differed; first, {progress.first_token_difference}.")
    elif progress.tokens_compared:
        say(f"Greedy outputs: all {progress.tokens_compared} tokens matched.")
    else:
        say("Greedy outputs: none to compare.")
    if stretch.device_fault:
        for at, number in enumerate(stretch.on_device):
            role = "may also have caused" if at else "is the likeliest cause of"
            requests = ", ".join(id[:200] for id in stretch.batches.get(number, ()))
            say(f"Step {number} {role} the dump's device fault ({stretch.device_fault}). Its requests: {requests}.")
    elif len(suspects := stretch.suspects) > 1:
        say(
            f"Steps {min(suspects)} {'and' if len(suspects) == 2 else 'to'} {max(suspects)} were in flight at the "
            "dump's end, since the engine schedules ahead. If `blackbox` names another of them, go by it: only it "
            "has the workers' records."
        )
    say(f"Failure: {_failure(stretch, outcome)}")
    if progress.stage != "done":
        return ENGINE_FAILED
    return DIFFERED if progress.batches_differing or progress.requests_differing else MATCHED


def _fate(outcome: Outcome) -> str:
    return outcome.ending or f"raised {outcome.progress.error}: {outcome.progress.message}"


def _failure(stretch: Stretch, outcome: Outcome) -> str:
    progress, failure, recorded_step = outcome.progress, stretch.failure, stretch.fatal_step
    in_flight = range(progress.step + 1 - max(1, progress.in_flight), progress.step + 1)
    is_device_fault = bool(device_faults.named_in(progress.message))
    step = plan.fatal_step_among(in_flight, progress.workers_are_apart, is_device_fault)
    if failure is not None:
        recorded = f"The dump has {failure.error[:100]} in step {recorded_step}."
        # Whether a separate worker's last output gets out before it dies is a race.
        candidates = in_flight if progress.workers_are_apart or is_device_fault else [step]
        is_alike = progress.error == failure.error and any(each in stretch.suspects for each in candidates)
    elif recorded_step is not None:
        recorded = f"The dump stops inside step {recorded_step}: its engine was killed, hung or was still at work."
        is_alike = outcome.ending is not None and progress.step >= min(stretch.suspects)
    else:
        recorded, is_alike = "", False
    if progress.stage == "done":
        return f"did not come back. {recorded}" if recorded else "none in the dump, and none now."
    when = f"In step {step}" if progress.steps else "Before the first step"
    now = f"{when} the engine {_fate(outcome)}"
    return f"came back. {now}" if is_alike else f"a new one. {recorded or 'The dump has none.'} {now}"
