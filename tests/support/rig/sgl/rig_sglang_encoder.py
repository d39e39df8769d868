"""Images for a model that has none. They go through SGLang's own embedding cache, to an encoder that makes zeros."""

from types import SimpleNamespace

import torch

IMAGES = {"album": [("cat", 6), ("dog", 9)], "album-again": [("dog", 9), ("hen", 4)]}  # by request, with their tokens
running = []


def items_of(request):
    from sglang.srt.managers.req_types import Modality, MultimodalDataItem

    at = 0
    for name, tokens in IMAGES[request.rid]:
        pixels = torch.tensor([*name.encode()])
        yield MultimodalDataItem(modality=Modality.IMAGE, offsets=[(at, at + tokens - 1)], feature=pixels)
        at += tokens


def with_images(run_batch):
    def run(scheduler, batch, *args, **kwargs):
        running[:] = [each for each in batch.reqs if each.rid in IMAGES and batch.forward_mode.is_extend()]
        for request in running:
            request.multimodal_inputs = SimpleNamespace(mm_items=[*items_of(request)])
        try:
            return run_batch(scheduler, batch, *args, **kwargs)
        finally:
            for request in running:
                request.multimodal_inputs = None

    return run


def encode(items):
    return [torch.zeros(last - first + 1, 8) for each in items for first, last in each.offsets]


def encoding(forward):
    from sglang.srt.managers import mm_schedule

    mm_schedule.init_mm_embedding_cache(1 << 20)

    def run(model, input_ids, *args, **kwargs):
        for request in running:
            items = request.multimodal_inputs.mm_items
            offsets, length = [each.offsets[0] for each in items], len(request.origin_input_ids)
            mm_schedule._get_chunked_prefill_embedding(
                encode, items, [0, len(items)], [0], [length], [offsets], input_ids
            )
        return forward(model, input_ids, *args, **kwargs)

    return run


def install():
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.models.llama import LlamaForCausalLM

    Scheduler.run_batch = with_images(Scheduler.run_batch)
    LlamaForCausalLM.forward = encoding(LlamaForCausalLM.forward)
