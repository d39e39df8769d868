"""SGLang misses its prefix cache, on two `ranks` or with sliding `windows`. It prints each request's cached tokens."""

import json
import sys
from pathlib import Path
from random import Random

import sglang

MODEL = Path(__file__).parents[1] / "rig/model"
draw, cached = Random(0), {}


def words(count):
    return draw.choices(range(3, 900), k=count)


def ask(id, prompt, **options):
    answer = engine.generate(input_ids=prompt, sampling_params={"max_new_tokens": 2}, rid=id, **options)
    cached[id] = answer["meta_info"]["cached_tokens"]


def on_ranks():
    history = words(600)
    for id, rank in ("first", 0), ("hopped", 1), ("sticky", 0):
        ask(id, history + words(30), routed_dp_rank=rank, session_id="chat")
    head, rest = words(40), words(800)
    ask("source", [*head, 901, *rest], routed_dp_rank=0)
    ask("nonce", [*head, 902, 903, *rest], routed_dp_rank=0)
    for id in "moved-source", "moved":
        ask(id, head + rest + words(3), routed_dp_rank=0)


def with_windows():
    document = words(400)
    for id in "first", "second", "third":
        ask(id, document + words(500))


def model_with_windows():
    config = json.loads((MODEL / "config.json").read_text())
    config |= {"architectures": ["Gemma2ForCausalLM"], "model_type": "gemma2", "sliding_window": 32}
    config |= {"head_dim": 64, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    return "model"


if __name__ == "__main__":
    has_ranks = sys.argv[1] == "ranks"
    engine = sglang.Engine(
        model_path=str(MODEL) if has_ranks else model_with_windows(),
        load_format="dummy",
        skip_tokenizer_init=True,
        device="cpu",
        dtype="float32",
        attention_backend="torch_native",
        sampling_backend="pytorch",
        max_total_tokens=8192,
        chunked_prefill_size=128,
        dp_size=2 if has_ranks else 1,
    )
    on_ranks() if has_ranks else with_windows()
    print("RESULT", json.dumps(cached), flush=True)
