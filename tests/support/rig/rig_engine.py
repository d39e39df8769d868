"""Engine arguments that suit the rig."""

import json
import shutil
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
IMAGE_TOKEN, IMAGE_PIXELS, PATCH_PIXELS = 999, 112, 14


def model_with_tokenizer(folder):
    """A copy of the model whose token N reads `wN`, for tests that need text."""
    model = Path(shutil.copytree(MODEL, Path(folder, "model")))
    vocabulary = {"type": "WordLevel", "vocab": {f"w{id}": id for id in range(1000)}, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": vocabulary, "pre_tokenizer": {"type": "Whitespace"}}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (model / "tokenizer_config.json").write_text(json.dumps(options))
    return {"model": str(model), "skip_tokenizer_init": False}


def vision_model(folder):
    """Engine arguments for a LLaVA round the rig's model. An image becomes 64 tokens."""
    arguments = model_with_tokenizer(folder)
    model, side = Path(arguments["model"]), {"height": IMAGE_PIXELS, "width": IMAGE_PIXELS}
    text = json.loads((model / "config.json").read_text())
    vision = {"model_type": "clip_vision_model", "image_size": IMAGE_PIXELS, "patch_size": PATCH_PIXELS}
    config = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava", "torch_dtype": "float32"}
    processor = {"processor_class": "LlavaProcessor", "image_token": f"w{IMAGE_TOKEN}", "patch_size": PATCH_PIXELS}
    files = {
        "config": config | {"text_config": text, "vision_config": vision, "image_token_index": IMAGE_TOKEN},
        "processor_config": processor | {"num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        "preprocessor_config": {"image_processor_type": "CLIPImageProcessor", "size": side, "crop_size": side},
    }
    for name, content in files.items():
        (model / f"{name}.json").write_text(json.dumps(content))
    return arguments
