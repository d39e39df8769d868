"""A program may compile a function that calls one that we hook."""

import torch
from rig_transformers import tiny_model
from torch._dynamo.testing import CompileCounter

PROMPT = torch.tensor([[3, 4, 5, 6]])


def test_one_that_prepares_its_own_inputs_is_one_graph(reporter):
    model, backend = tiny_model(), CompileCounter()

    def embed(ids):
        return model.get_input_embeddings()(model.prepare_inputs_for_generation(ids, use_cache=False)["input_ids"])

    assert torch.equal(torch.compile(embed, backend=backend, fullgraph=True)(PROMPT), embed(PROMPT))
    assert backend.frame_count == 1


def test_one_that_generates_gets_the_same_tokens(reporter):
    model = tiny_model()
    model.forward = torch.compiler.disable(model.forward)  # tracing it would take most of the time

    def generate(ids):
        return model.generate(ids, max_new_tokens=2, do_sample=False)

    try:
        assert torch.equal(torch.compile(generate, backend="eager")(PROMPT), generate(PROMPT))
    finally:
        torch.compiler.reset()
