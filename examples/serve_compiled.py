"""An ordinary transformers program, which knows nothing of OpenTelemetry. It runs on a CPU or a GPU.

It has two faults that real servers have: its KV cache is too small for its load, and its warm-up
covers one prompt length where the load has others. Its flags are for trying the fixes.
"""

import argparse
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, ContinuousBatchingConfig, GenerationConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["the tides", "bread", "prime numbers", "volcanoes"]
NEW_TOKENS = 48
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

BATCHING = ContinuousBatchingConfig(
    page_size=16,
    num_blocks=14,
    max_batch_tokens=128,
    max_requests_per_batch=len(TOPICS),
    safety_margin=0.0,
    cpu_offload_space=3 / 1024,  # in GiB: room to swap one request out, so the next has to be computed again
    # The eager backend traces as any other does, but needs no C++ compiler and takes seconds, not minutes.
    varlen_compile_config=CompileConfig(backend="eager", mode="default"),
    use_cuda_graph=False,
    auto_switch_to_flash=False,
)


def without_pinned_memory():
    """transformers pins its swap space, which takes a GPU's driver. On a CPU, ordinary memory will do."""
    empty = torch.empty
    return patch("torch.empty", lambda *sizes, pin_memory=False, **options: empty(*sizes, **options))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-blocks", type=int, default=BATCHING.num_blocks)
    parser.add_argument("--max-requests-per-batch", type=int, default=BATCHING.max_requests_per_batch)
    parser.add_argument("--warm-up", type=int, nargs="+", default=[], metavar="TOKENS", help="more sizes of a step")
    parser.add_argument("--recompile-limit", type=int, default=torch._dynamo.config.recompile_limit)
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    batching = replace(
        BATCHING, num_blocks=arguments.num_blocks, max_requests_per_batch=arguments.max_requests_per_batch
    )
    torch._dynamo.config.recompile_limit = arguments.recompile_limit
    print(f"Loading {MODEL} on {DEVICE} (a download of 270 MB, the first time) ...", flush=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    generation = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    manager = model.init_continuous_batching(generation, batching)

    print("Warming up ...", flush=True)
    with without_pinned_memory() if DEVICE == "cpu" else nullcontext():
        manager.warmup()
    for tokens in arguments.warm_up:
        with torch.no_grad():
            manager.batch_processor.model_runner.run_one_warmup(model, tokens, max_kv_read=0)

    for topic in TOPICS:
        chat = [{"role": "user", "content": f"Explain {topic} in detail."}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        manager.add_request(prompt, request_id=topic.replace(" ", "-"), streaming=True)
    manager.start()
    answers = {}
    try:
        with tqdm(total=len(TOPICS) * NEW_TOKENS, desc="Serving", unit="token") as progress:
            for output in manager:
                progress.update()
                if output.is_finished():
                    answers[output.request_id] = output.error or tokenizer.decode(output.generated_tokens)
                if len(answers) == len(TOPICS):
                    break
    finally:
        manager.stop(hard_stop=True)
    for request, text in answers.items():
        print(f"{request}: {' '.join(text.split())[:100]}")
    if error := manager.background_thread_status.fatal_error:
        raise error


if __name__ == "__main__":
    main()
