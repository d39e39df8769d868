"""A rig worker whose steps also pay for images and for logprobs, and a vision model for it that has no weights.

Its options, besides the rig's:

    image_ms     device time of each image that runs through the encoder
    logprobs_ms  that of each row which asks for logprobs
"""

import json
from pathlib import Path

import numpy
from rig_engine import model_with_tokenizer
from rig_worker import RigWorker
from vllm.v1.outputs import LogprobsLists

IMAGE_TOKEN, IMAGE_PIXELS, PATCH_PIXELS = 999, 112, 14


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


class NeighboursWorker(RigWorker):
    def init_device(self):
        super().init_device()
        self.logprobs = {}
        self.truth.added = []  # for each step and kind of work, the seconds that each request added

    def execute_model(self, output):
        self.logprobs |= {new.req_id: new.sampling_params.logprobs for new in output.scheduled_new_reqs}
        returned = super().execute_model(output)
        rows = len(output.num_scheduled_tokens)
        if most := max((self.logprobs[id] or 0 for id in output.num_scheduled_tokens), default=0):
            ids = numpy.tile(numpy.arange(most + 1), (rows, 1))
            self.result.logprobs = LogprobsLists(ids, numpy.full(ids.shape, -1.0), numpy.ones(rows, int))
        return returned

    def run_batch(self, output):
        tokens, options, usual = output.num_scheduled_tokens, self.options, self.options["step_ms"]
        added = {
            "prefill": {id: count * options["token_us"] / 1e6 for id, count in tokens.items() if count > 1},
            "encoder": {id: len(at) * options["image_ms"] / 1e3 for id, at in output.scheduled_encoder_inputs.items()},
            "logprobs": {id: options["logprobs_ms"] / 1e3 for id in tokens if self.logprobs[id]},
        }
        self.truth.added.append(added)
        options["step_ms"] += 1e3 * (sum(added["encoder"].values()) + sum(added["logprobs"].values()))
        super().run_batch(output)
        options["step_ms"] = usual

    def reset_mm_cache(self):
        pass
