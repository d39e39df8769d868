"""The real SGLang on a CPU, and a comparison of our state with its own at every step."""

import json
import os

from otel_llm_inference.journal import events, tail
from otel_llm_inference.state.launch import Launch as State
from otel_llm_inference.state.observer import Observer
from support.launching import CHECKOUT, RIG, programs_of


def variables(*parts):
    """`parts` are those of rig_sglang.py."""
    models = programs_of("sglang").parent.glob("lib/*/site-packages/sglang/srt/models/*.py")
    return {
        "PYTHONPATH": os.pathsep.join(map(str, [CHECKOUT / "examples/sglang_cpu", RIG / "sgl"])),
        "RIG_SGLANG": " ".join(parts),
        "SGLANG_USE_CPU_ENGINE": 1,
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join({each.stem for each in models} - {"llama"}),  # it imports all others
        "HF_HUB_OFFLINE": 1,
        "OMP_NUM_THREADS": 1,
    }


def truth(folder):
    return [json.loads(line) for line in (folder / "truth.jsonl").read_text().splitlines()]


def steps_in(journals):
    """Each step as the reporter knows it once it is scheduled, in the form of the rig's witness."""
    state, records, steps = State(Observer()), [], []
    for journal in journals:
        records += [(record, journal.pid) for record in journal.records]
    for record, pid in sorted(records, key=lambda each: each[0].time):
        for event in record.events:
            state.apply(event, record.time, pid)
        for event in record.events:
            if isinstance(event, events.StepScheduled):
                engine = state.engines[event.engine]
                step = engine.steps.last
                steps.append(
                    {
                        "step": step.number,
                        "batch": sorted(step.requests),
                        "tokens": step.tokens,
                        "pages": {id: held[0] for id, held in engine.cache.holders.items()},
                        "pools": {tier: [it.active, it.cached, it.free] for tier, it in engine.cache.pools.items()},
                        "evictions": engine.totals.evictions[""],
                        "queues": [engine.scheduler.queues.running, engine.scheduler.queues.waiting],
                    }
                )
    return steps


def journals_in(folder):
    for path in folder.rglob("*.journal"):
        with path.open("rb") as file:
            yield tail.read(file)
