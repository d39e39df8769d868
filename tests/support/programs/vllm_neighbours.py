"""Two chats, each with a costly neighbour: first some requests with images, and then one for logprobs."""

import json
import sys

from PIL import Image
from rig_engine import ARGUMENTS, IMAGE_PIXELS, IMAGE_TOKEN, vision_model
from vllm import EngineArgs, LLMEngine, SamplingParams


def ask(id, tokens, prompt=30, colours=(), **sampling):
    words = [f"w{10 + len(id)}"] * prompt + [f"w{IMAGE_TOKEN}"] * len(colours)
    images = [Image.new("RGB", (IMAGE_PIXELS, IMAGE_PIXELS), (colour, 0, 0)) for colour in colours]
    asked = {"prompt": " ".join(words)} | ({"multi_modal_data": {"image": images}} if images else {})
    return id, asked, SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **sampling)


def add(id, asked, sampling):
    engine.add_request(id, *engine.renderer.render_cmpl([asked]), sampling)


def play(arrivals):
    """Each request is added after so many outputs of the first."""
    add(*(first := arrivals.pop(0)))
    outputs = 0
    while engine.has_unfinished_requests():
        outputs = max([outputs, *(len(it.outputs[0].token_ids) for it in engine.step() if it.request_id == first[0])])
        for due in [each for each in arrivals if each <= outputs]:
            add(*arrivals.pop(due))


if __name__ == "__main__":
    chosen = {"worker_cls": "rig_neighbours.NeighboursWorker", "max_num_batched_tokens": 1024}
    engine = LLMEngine.from_engine_args(EngineArgs(**ARGUMENTS | vision_model(".") | chosen | json.loads(sys.argv[1])))
    play({0: ask("usual", 60), 10: ask("usual-text", 5, prompt=200), 20: ask("usual-nine", 25, n=9)})
    albums = {15 * at: ask(f"album-{at}", 4, 8, range(10 * at, 11 * at)) for at in range(1, 5)}
    play({0: ask("beside-images", 100), **albums, 80: ask("album-again", 4, 9, [10])})
    play({0: ask("beside-logprobs", 70), 20: ask("scorer", 30, n=8, logprobs=20)})
    engine.collective_rpc("save_truth")
