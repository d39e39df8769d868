"""Arguments with which SGLang's engine runs the rig's model on a CPU."""

from pathlib import Path

ARGUMENTS = {
    "model_path": str(Path(__file__).parents[1] / "model"),
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
}
