"""Prints the figures in docs/performance.md and accuracy.md, and profiles to stderr. Arguments choose parts."""

import sys

import accuracy
import cost_model
import history
import own_costs
import prefix_cache
import report_scale
import reporter_scale
import slowdowns
import tuning

import engines

PARTS = [
    engines.gil_share,
    engines.features,
    engines.without_extension,
    engines.hook_time,
    engines.large_pool,
    engines.throughput,
    engines.input_dump,
    engines.alternatives,
    engines.transformers,
    engines.sglang,
    engines.cpu_model,
    accuracy.server_share,
    accuracy.step_time,
    accuracy.client_time,
    cost_model.cost_model,
    slowdowns.slowdowns,
    slowdowns.slowdowns_on_cpu_model,
    tuning.predictions,
    tuning.predictions_on_cpu_model,
    tuning.tuning_speed,
    tuning.repeats,
    prefix_cache.capacity_curve,
    prefix_cache.prefix_model,
    own_costs.reporter,
    own_costs.overload,
    reporter_scale.large_batches,
    reporter_scale.long_queue,
    reporter_scale.long_prompts,
    own_costs.import_cost,
    own_costs.soak,
    history.history,
    history.history_on_stand_in,
    report_scale.run_cost,
    report_scale.report,
    report_scale.empty_objects,
    report_scale.eight_engines,
]

by_name = {part.__name__: part for part in PARTS}
if unknown := set(sys.argv[1:]) - by_name.keys():
    sys.exit(f"There is no benchmark {unknown.pop()!r}. They are: {', '.join(by_name)}.")
print("| Figure | Result |\n| --- | --- |")
for name in sys.argv[1:] or by_name:
    for figure, result in by_name[name]():
        print(f"| {figure} | {result} |", flush=True)
