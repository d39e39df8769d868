"""Engine arguments that suit the V0 rig."""

from pathlib import Path

ARGUMENTS = {
    "model": str(Path(__file__).parents[1] / "model"),
    "served_model_name": "rig",
    "skip_tokenizer_init": True,
    "dtype": "float32",
    "block_size": 8,
    "max_model_len": 96,
    "max_num_seqs": 16,
    "swap_space": 0.01,
    "disable_log_stats": True,
}
