"""Engine arguments that suit the rig."""

from pathlib import Path

MODEL = str(Path(__file__).parent / "model")
ARGUMENTS = {
    "model": MODEL,
    "served_model_name": "rig",
    "skip_tokenizer_init": True,
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 32,
    "max_model_len": 1024,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 32768,
    "distributed_executor_backend": "uni",
}
OFFLOAD = {"kv_offloading_size": 0.01, "kv_offloading_backend": "native"}
