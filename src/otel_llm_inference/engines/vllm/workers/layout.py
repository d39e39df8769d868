"""The KV cache's layout, from vLLM's configuration and from the tensors that a worker made of it."""

from collections.abc import Iterator, Sequence
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture.worker import shapes
from otel_llm_inference.capture.worker.warmup import Layout
from otel_llm_inference.journal.events import BlockSized


def _layer_specs(group: Any) -> list[Any]:
    if hasattr(group, "kv_cache_specs"):
        return list(group.kv_cache_specs.values())
    by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return [by_layer.get(layer, group.kv_cache_spec) for layer in group.layer_names]


def _block_bytes(config: Any) -> int:
    tensors = [each for each in config.kv_cache_tensors if not getattr(each, "host_resident", False)]
    if not tensors:
        return 0
    # Tensors that name their `layers` are views of one allocation, and each gives that allocation's size.
    sizes = [each.size for each in tensors]
    return int((max(sizes) if hasattr(tensors[0], "layers") else sum(sizes)) // config.num_blocks)


def report_block_bytes(engine: str, configs: Sequence[Any]) -> None:
    launch.describe(BlockSized(engine, sum(map(_block_bytes, configs))))


def _logical_shapes(spec: Any, blocks: int) -> Iterator[str]:
    if hasattr(spec, "shapes"):  # a state-space layer
        for shape, dtype in zip(spec.shapes, spec.dtypes, strict=False):
            yield shapes.describe((blocks, *shape), dtype)
    elif hasattr(spec, "num_kv_heads"):
        kv_tensors = 1 if "MLA" in type(spec).__name__ else 2
        yield shapes.describe((blocks, kv_tensors, spec.block_size, spec.num_kv_heads, spec.head_size), spec.dtype)


def describe(config: Any, blocks: int) -> Layout:
    specs = [spec for group in config.kv_cache_groups for spec in _layer_specs(group)]
    return Layout(
        blocks,
        min((spec.block_size for spec in specs), default=None),
        len(config.kv_cache_groups),
        _block_bytes(config) * blocks,
        [shape for spec in specs for shape in _logical_shapes(spec, blocks)],
        "spec",
    )


def tensors_in(nested: Any) -> Iterator[Any]:
    if hasattr(nested, "shape"):
        yield nested
    elif isinstance(nested, dict | list | tuple):
        for each in nested.values() if isinstance(nested, dict) else nested:
            yield from tensors_in(each)


def tensor_shapes(nested: Any) -> list[str]:
    return [shapes.describe(each.shape, each.dtype) for each in tensors_in(nested)]


def with_tensors(layout: Layout, worker: Any) -> Layout:
    real = tensor_shapes(getattr(getattr(worker, "model_runner", None), "kv_caches", None))
    return layout._replace(tensors=real, source="tensors") if real else layout
