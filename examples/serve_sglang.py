"""An ordinary SGLang script, which knows nothing of OpenTelemetry. Its KV cache is small enough to run out.

On a CPU it needs examples/sglang_cpu on PYTHONPATH.
"""

import os

os.environ |= {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "OMP_WAIT_POLICY": "PASSIVE"}

import sglang
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The most tokens of each answer. When a short one ends, SGLang takes on more long ones than it has room for.
TOPICS = {"the tides": 80, "bread": 80, "prime numbers": 12, "volcanoes": 80, "chess": 16, "sleep": 80}

if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]),
        served_model_name=MODEL,
        device="cpu",
        dtype="float32",
        attention_backend="torch_native",
        sampling_backend="pytorch",
        disable_overlap_schedule=True,  # a CPU has no device to overlap with
        max_total_tokens=330,
        schedule_conservativeness=0.3,
    )
    template = engine.tokenizer_manager.tokenizer.apply_chat_template
    chats = [[{"role": "user", "content": f"Explain {topic} in detail."}] for topic in TOPICS]
    prompts = [template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
    for answer in engine.generate(prompts, [{"temperature": 0, "max_new_tokens": most} for most in TOPICS.values()]):
        print(answer["text"].partition(". ")[0].strip()[:100])
    engine.shutdown()
