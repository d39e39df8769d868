"""What `tune` predicts for a change, against what real vLLM does with that change. Each case is printed to stderr.

`GPUS` names the measured GPUs, as for the cost model. `RUNS` names a folder that keeps the engines' runs.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import permutations, product
from pathlib import Path
from typing import NamedTuple

import large_recordings
from click.testing import CliRunner
from cost_model import gpus
from msgspec.structs import replace
from tuning_runs import FACTORS, SHORTAGES, CpuSetup, Runs, Setup

from otel_llm_inference.cli import main
from otel_llm_inference.report.analysis import comparison, objectives
from otel_llm_inference.report.analysis.tuning import tuner
from otel_llm_inference.report.gc_pause import without_collections
from otel_llm_inference.report.load import reading
from otel_llm_inference.report.model import replayable
from otel_llm_inference.report.model.figures.latency import KINDS
from otel_llm_inference.tuning.replay import replay

LOADS = "chat", "documents", "turns", "burst"
TARGETS = {"ttft": (0.1, 0.02), "tpot": (0.05, 0), "duration": (0.05, 0)}  # for the p95: a share, or so many seconds
HEADROOM_TARGET = 0.1
REPEATS = int(os.environ.get("REPEATS", 20))


class Case(NamedTuple):
    """One prediction. It has no errors if it was refused."""

    recorded: Setup
    errors: dict[str, float]
    is_within: bool = False


@contextmanager
def _runs(recorded, rerun=()):
    with tempfile.TemporaryDirectory() as temporary:
        runs = Runs(os.environ.get("RUNS", temporary))
        # The rig mostly sleeps, so two can share two cores. A real model takes a core of its own.
        with ThreadPoolExecutor(1 if isinstance(recorded[0], CpuSetup) else 2) as pool:
            list(pool.map(runs.record, recorded))
            list(pool.map(runs.rerun, rerun))
        yield runs


def _tune(runs, recorded, changed, *options):
    """Every setting that a search could move is given, so that the answer is for these settings."""
    settings = changed.settings | {"long_prefill_token_threshold": 0}
    arguments = ["tune", "--json", *(f"--set={name}={value}" for name, value in settings.items()), *options]
    return json.loads(
        CliRunner().invoke(main, [*arguments, str(runs.recording(recorded))], catch_exceptions=False).stdout
    )


def _judged(label, recorded, answer, errors, is_within):
    figures = ", ".join(f"{name} {error:+.1%}" for name, error in errors.items())
    verdict = "within" if is_within else "MISSED" if errors else "REFUSED"
    why = answer["no_prediction"] or "The headroom is only a lower bound."
    print(f"{verdict} {recorded} -> {label}: {figures or why}", file=sys.stderr)
    return Case(recorded, errors, is_within)


def _latency(runs, recorded, changed, factor):
    answer, seen, errors, within = (
        _tune(runs, recorded, changed, f"--load={factor}"),
        runs.seen(changed, factor),
        {},
        [],
    )
    for name, (share, seconds) in TARGETS.items() if answer["predicted"] else ():
        predicted, real = answer["predicted"]["latency"][KINDS[name].name]["p95"], seen[name]["p95"]
        errors[name] = predicted / real - 1
        within.append(abs(predicted - real) <= max(share * real, seconds))
    return _judged(f"{changed.shortage} x{factor}", recorded, answer, errors, bool(within) and all(within))


def _headroom(runs, recorded, changed, factor):
    """The objective is what the engine gave at this factor, so the true headroom is the factor.

    It is set on the latency that the load moved more, since one that hardly moves has no clear crossing.
    """
    before, after = runs.seen(changed), runs.seen(changed, factor)
    name = max("ttft", "tpot", key=lambda each: after[each]["p95"] / before[each]["p95"])
    answer = _tune(runs, recorded, changed, f"--slo={name}.p95={after[name]['p95']:.6f}s")
    is_given = answer["predicted"] and not answer["headroom_is_at_least"]
    errors = {"headroom": (answer["headroom"] or 0) / factor - 1} if is_given else {}
    is_within = bool(errors) and abs(errors["headroom"]) <= HEADROOM_TARGET
    return _judged(f"{changed.shortage}, {name} as at x{factor}", recorded, answer, errors, is_within)


def _summary(cases):
    given = [each for each in cases if each.errors]
    within = sum(each.is_within for each in cases)
    counts = f"{within} of {len(cases)} within, {len(given) - within} missed, {len(cases) - len(given)} refused"
    sizes = {name: sorted(abs(each.errors[name]) for each in given) for name in (given[0].errors if given else ())}
    spreads = (
        f"{name} {statistics.median(it):.1%} / {it[len(it) * 9 // 10]:.1%} / {it[-1]:.1%}" for name, it in sizes.items()
    )
    return f"{counts}; errors (median / p90 / worst): {', '.join(spreads)}"


def scores(runs, setups, label):
    """Each recording predicts every other run of its device and load."""
    pairs = [(a, b) for a, b in product(setups, repeat=2) if (a.device, a.load) == (b.device, b.load)]
    wanted = [(a, b, factor) for a, b in pairs for factor in (1, *FACTORS) if (a, 1) != (b, factor)]
    calm = [(a, b, factor) for a, b, factor in wanted if runs.seen(a) and runs.seen(b, factor)]
    if len(calm) < len(wanted):
        yield f"Cases that lack an undisturbed run, {label}", f"{len(wanted) - len(calm)} of {len(wanted)}"
    cases = [_latency(runs, *each) for each in calm]
    yield f"Predicted p95, {label}", _summary(cases)
    for name in "device", "load", "shortage":
        groups = dict.fromkeys(getattr(each.recorded, name) for each in cases)
        for group in groups if len(groups) > 1 else ():
            chosen = [each for each in cases if getattr(each.recorded, name) == group]
            yield f"The same, recorded with the {name} {Path(group).name}", _summary(chosen)
    heavier = [(a, b, factor) for a, b, factor in calm if factor > 1 and b.shortage in (a.shortage, "nothing")]
    yield f"Headroom, {label}", _summary([_headroom(runs, *each) for each in heavier if runs.seen(each[1])])


def _setups():
    return [Setup(device, load, shortage) for shortage in SHORTAGES for load in LOADS for device in gpus().values()]


def predictions():
    with _runs(setups := _setups(), setups) as runs:
        yield from scores(runs, setups, "the rig")


def predictions_on_cpu_model():
    setups = [CpuSetup("cpu", "short_chat", shortage) for shortage in ("nothing", "slots", "budget")]
    with _runs(setups, setups) as runs:
        yield from scores(runs, setups, "SmolLM2-135M on the CPU")


def _cpu_seconds(work, *arguments):
    began = time.process_time()
    with without_collections():
        result = work(*arguments)
    return time.process_time() - began, result


def _speed(scenario, engine):
    seconds, replayed = _cpu_seconds(replay, replace(scenario, limits=replace(scenario.limits, engine=engine)))
    return max(replayed.end) / seconds


def _search(recorded):
    """No setting meets this TTFT on one engine, so the search tries the most, and then looks for replicas."""
    answer = tuner.answer(
        recorded, tuner.Question(objectives=[*map(objectives.parse, ["ttft.p95=150ms", "tpot.p95=25ms"])])
    )
    if not answer.plan:
        sys.exit(answer.no_prediction)
    return answer.plan.headroom


def tuning_speed():
    setups = [each for each in _setups() if each.shortage == "everything"]
    with _runs(setups) as runs, tempfile.TemporaryDirectory() as temporary:
        recordings = [reading.read([runs.recording(each)]) for each in setups]
        for engine in "vllm", "sglang":
            speeds = [_speed(replayable.of(each).scenario, engine) for each in recordings]
            yield f"A replay's speed, {engine}", f"{min(speeds):,.0f} to {max(speeds):,.0f} times real time"
        searches = [_cpu_seconds(_search, each)[0] for each in recordings]
        yield "A search on those recordings", f"{min(searches):.1f} to {max(searches):.1f} s"
        large, seconds_apart = Path(temporary, "large.jsonl"), runs.seen(setups[0])["seconds"] + 1
        CliRunner().invoke(main, ["save", "--otlp", "--out", str(large), str(runs.recording(setups[0]))])
        count = large_recordings.write_json(large, large_recordings.REQUESTS, large, seconds_apart)
        to_read, recorded = _cpu_seconds(reading.read, [large])
        yield (
            f"A search on {count:,} requests",
            f"{_cpu_seconds(_search, recorded)[0]:.1f} s, after {to_read:.0f} s to read them",
        )


def repeats():
    """`compare` on repeats of one load that queues."""
    setups = [Setup(next(iter(gpus().values())), "burst", "slots", repeat) for repeat in range(REPEATS)]
    with _runs(setups) as runs:
        recordings = [reading.read([runs.recording(each)]) for each in setups if runs.seen(each)]
    raised = [bool(comparison.compare(*pair).regressions) for pair in permutations(recordings, 2)]
    yield f"Regressions between {len(recordings)} repeats of a load", f"{sum(raised)} of {len(raised)} ordered pairs"
