"""vLLM under load: the model-free rig at 10 ms a step, or with the argument `model`, SmolLM2 on the CPU.

Other arguments name features in `vllm_features`.
"""

import itertools
import os
import sys

import rounds
from vllm import EngineArgs, LLMEngine, SamplingParams

MODEL = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 32,
    "kv_cache_memory_bytes": 1 << 28,
    "max_model_len": 256,
    "distributed_executor_backend": "uni",
}


def process_id(worker):
    return os.getpid()


def run_round(batch, seconds):
    live = set()

    def add(tokens):
        name, prompt = rounds.new_request()
        extra = vllm_features.from_prefill_node(name) if "decode_node" in sys.argv else None
        sampling = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, extra_args=extra)
        engine.add_request(name, {"prompt_token_ids": prompt}, sampling, lora_request=next(adapters))
        live.add(name)

    for tokens in rounds.first_lengths(batch):
        add(tokens)
    meter = rounds.Meter(seconds)
    while meter.goes_on(len(outputs := engine.step())):
        for output in outputs:
            if output.finished:
                live.remove(output.request_id)
                add(rounds.OUTPUT_TOKENS)
    engine.abort_request(list(live))
    return meter.result()


if __name__ == "__main__":
    adapters = itertools.repeat(None)
    if "model" in sys.argv:
        arguments = MODEL
    else:
        import vllm_features
        from rig_engine import ARGUMENTS

        arguments = ARGUMENTS | {
            "block_size": 16,
            "num_gpu_blocks_override": 8192,
            "additional_config": {"step_ms": 10},
        }
        for feature in vllm_features.ARGUMENTS.keys() & sys.argv:
            arguments |= vllm_features.ARGUMENTS[feature]
        if "lora" in sys.argv:
            adapters = itertools.cycle(vllm_features.ADAPTERS)
    if "own-tracing" in sys.argv:
        arguments |= {"otlp_traces_endpoint": os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] + "/v1/traces"}
    engine = LLMEngine.from_engine_args(EngineArgs(**arguments))
    rounds.serve_orders(run_round, engine.collective_rpc(process_id)[0])
