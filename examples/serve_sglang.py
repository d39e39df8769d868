"""An ordinary SGLang script, which knows nothing of OpenTelemetry. Its KV cache is small enough to run out.

It takes two of SGLang's flags, to try a fix. On a CPU it needs examples/sglang_cpu on PYTHONPATH.
"""

import argparse
import os
from itertools import cycle

# On one thread, the model leaves the other cores to whatever else the host is doing.
os.environ |= {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "OMP_NUM_THREADS": "1"}

import sglang
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = [
    *("tides", "bread", "chess", "sleep", "rain", "jazz", "soap", "maps", "bees", "glass", "comets", "tea"),
    *("rust", "kites", "salt", "ice", "owls", "paper", "clocks", "rice", "wind", "coral", "steel", "fog"),
]
# The most tokens of each answer, in turn. When a short one ends, SGLang takes on more long ones than it has room for.
ANSWER_TOKENS = 48, 48, 8, 48, 12, 48

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-total-tokens", type=int, default=240)
    parser.add_argument("--max-running-requests", type=int)
    engine = sglang.Engine(
        **vars(parser.parse_args()),
        model_path=snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]),
        served_model_name=MODEL,
        device="cpu",
        dtype="float32",
        attention_backend="torch_native",
        sampling_backend="pytorch",
        disable_overlap_schedule=True,  # a CPU has no device to overlap with
        schedule_conservativeness=0.3,
    )
    template = engine.tokenizer_manager.tokenizer.apply_chat_template
    chats = [[{"role": "user", "content": f"Explain {topic} in detail."}] for topic in TOPICS]
    prompts = [template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
    sampling = [{"temperature": 0, "max_new_tokens": most} for _, most in zip(TOPICS, cycle(ANSWER_TOKENS))]
    for topic, answer in zip(TOPICS, engine.generate(prompts, sampling, rid=TOPICS), strict=True):
        print(f"{topic}: {' '.join(answer['text'].split())[:90]}")
    engine.shutdown()
