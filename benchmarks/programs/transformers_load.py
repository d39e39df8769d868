"""transformers' continuous batching under load, with a model so small that the engine's Python is most of a step."""

import os

import rounds
import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig


def run_round(batch, seconds):
    live = set()

    def add(tokens):
        name, prompt = rounds.new_request()
        live.add(manager.add_request(prompt, request_id=name, max_new_tokens=tokens, streaming=True))

    for tokens in rounds.first_lengths(batch):
        add(tokens)
    meter = rounds.Meter(seconds)
    for tokens, output in enumerate(manager, 1):
        if output.request_id in live and output.is_finished():
            live.remove(output.request_id)
            add(rounds.OUTPUT_TOKENS)
        if tokens % batch == 0 and not meter.goes_on(batch):
            break
    for name in live:
        manager.cancel_request(name)
    return meter.result()


torch.set_num_threads(1)
shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=1000, **shape))
batching = ContinuousBatchingConfig(page_size=16, num_blocks=2048, max_batch_tokens=256, auto_switch_to_flash=False)
manager = model.init_continuous_batching(GenerationConfig(do_sample=False, eos_token_id=-1), batching)
manager.start()
rounds.serve_orders(run_round, os.getpid())
manager.stop(hard_stop=True)
