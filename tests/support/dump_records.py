"""Made-up traffic for the dump's writer, with the steps that a reader must give back."""

import random

from otel_llm_inference.dump import format
from otel_llm_inference.dump.folder import Limits
from otel_llm_inference.dump.series import Series

ROOMY = Limits(1 << 30, 1000, 1 << 40)


def header(dump="0" * 12, **changes):
    fields = {"type": "header", "format": format.NAME, "version": 1, "dump": dump, "engine": "vllm", "rank": 0}
    fields |= {"engine_version": "1", "model": "org/model", "source": "scheduler", "settings": {}, "unrecorded": []}
    return fields | changes


def traffic(steps, seed=0):
    """Returns the records, and by step number each request's input tokens and block table."""
    draw, records, truth, live = random.Random(seed), [], {}, {}
    for number in range(1, steps + 1):
        if len(live) < 2 or draw.random() < 0.2:
            prompt = draw.choices(range(1000), k=draw.randint(1, 12))
            live[f"r{number}"] = {"tokens": list(prompt), "done": 0, "blocks": []}
            records.append({"type": "request", "id": f"r{number}", "prompt": prompt, "sampling": {"temperature": 0}})
        step = {"type": "step", "time": 0.0, "step": number, "role": "target", "requests": list(live)}
        step |= {"prefix_lengths": [], "input_lengths": [], "new_blocks": {}}
        truth[number], sampled = {}, []
        for id, request in live.items():
            inputs = request["tokens"][request["done"] :][:8]
            step["prefix_lengths"].append(request["done"])
            step["input_lengths"].append(len(inputs))
            request["done"] += len(inputs)
            if new := draw.choices(range(99), k=(request["done"] + 3) // 4 - len(request["blocks"])):
                step["new_blocks"][id], request["blocks"] = [new], request["blocks"] + new
            truth[number][id] = inputs, [request["blocks"]]
            sampled.append([draw.randrange(1000)] * (request["done"] == len(request["tokens"])))
            request["tokens"] += sampled[-1]
        records += [step, {"type": "output", "step": number, "requests": list(live), "tokens": sampled}]
        for id in [id for id in live if draw.random() < 0.1]:
            del live[id]
            records.append({"type": "end", "id": id, "reason": "stop"})
    return records, truth


def write(folder, records, limits=ROOMY, **changes):
    series = Series(folder, header(**changes), limits)
    for record in records:
        series.write(record)
    series.close()
    return series


def inputs_of(steps):
    return {
        step["step"]: {row["request_id"]: (row["token_ids"], row["block_tables"]) for row in step["rows"]}
        for step in steps
    }
