"""The cost model's error, and what it flags, with real GPUs' step times in virtual time.

`GPUS` names a folder with a folder of measurements for each GPU. Without it the made-up curve is used.
"""

import os
import statistics
import sys
from pathlib import Path

from support.launching import RIG
from support.simulated_gpu import SimulatedGpu, chat

sys.path.append(str(RIG))
from measured_curve import curve_named

SEEDS = range(1, 6)
LOADS = {"light": (1, 2048), "heavy": (5, 2048), "large steps": (3, 8192)}  # requests a second, and the token budget


def gpus():
    """Each one's name, and the rig's `curve` for it."""
    folders = Path(os.environ["GPUS"]).iterdir() if "GPUS" in os.environ else ()
    return {each.name: str(each.resolve()) for each in sorted(folders) if each.is_dir()} or {"a made-up GPU": "8b"}


def cost_model():
    for name, source in gpus().items():
        curve, decode, others, false, misses, found = curve_named(source), [], [], 0, [], 0
        for seed in SEEDS:
            for rate, budget in LOADS.values():
                gpu = SimulatedGpu(curve, slots=256, budget=budget, seed=seed).run(chat(rate, 90, seed))
                decode, others = (a + b for a, b in zip((decode, others), gpu.errors(), strict=True))
                false += len(gpu.seen.slowdowns)
                misses.append(abs(gpu.seen.part("interference") / gpu.true_interference.total() - 1))
                gpu.slower = lambda seconds: 1.3 if 60 < seconds < 70 else 1
                found += bool(gpu.run(chat(rate, 90, seed)).seen.slowdowns)
        errors = f"{statistics.median(decode):.1%} for decode steps and {statistics.median(others):.1%} for the others"
        yield f"Median error of the cost model, {name}", errors
        runs = f"{false} false slowdowns in {len(misses)} runs; `interference` within {max(misses):.1%}"
        yield f"Verdicts, {name}", f"{runs}; {found} of {len(misses)} slowdowns of 1.3 times found"
