"""What Dynamo traced: a graph's inputs, and where the graph broke."""

import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from otel_llm_inference.capture.worker import compiles, shapes
from otel_llm_inference.capture.worker.compiles import Compile
from otel_llm_inference.engines.torch import guards, variants
from otel_llm_inference.patching import call_stack
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.schema import attr

MAX_BREAKS = 4
_WEIGHT = re.compile(r"_(parameters|buffers)\[|_(parameters|buffers)_")
_SOURCE_MARKS = re.compile(r"^[LG]_|_$")


def _name(node: Any) -> str:
    return _SOURCE_MARKS.sub("", str(node.target))[-80:]


def describe_inputs(graph: Any, examples: Iterable[Any]) -> shapes.Shape:
    torch = sys.modules["torch"]
    nodes = [node for node in graph.graph.nodes if node.op == "placeholder"]
    tensors = {
        _name(node): example
        for node, example in zip(nodes, examples, strict=False)
        if isinstance(example, torch.Tensor)
        and not isinstance(example, torch.nn.Parameter)
        and not _WEIGHT.search(str(node.target))
    }
    sizes = {
        f"{name}.shape[{at}]": known
        for name, tensor in tensors.items()
        for at, size in enumerate(tensor.shape)
        if isinstance(known := shapes.hinted(size), int)
    }
    dynamic = frozenset(
        f"{_name(node)}.shape[{at}]"
        for node in nodes
        for at, size in enumerate(getattr(node.meta.get("example_value"), "shape", ()))
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number
    )
    text = shapes.fold(shapes.describe(each.shape, each.dtype) for each in tensors.values())
    return shapes.Shape(sizes, text, dynamic)


def _renamed_inputs(graph: Any, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """torch names an input after the way to it, with each key on that way."""
    for node in graph.graph.nodes:
        if source := getattr(node.meta.get("grapharg"), "source", None):
            path = variants.without_scope(source.name() if callable(source.name) else source.name)
            if (shown := guards.without_keys(path, names)) != path:
                yield _name(node), shown[-80:]


def note_break(compile: Compile, cause: str, stack: Sequence[Any] | None) -> None:
    where = f"{call_stack.short_path(stack[-1].filename)}:{stack[-1].lineno}: " if stack else ""
    known = compile.attributes.get(attr.GRAPH_BREAKS)
    breaks = [*(known if isinstance(known, list) else ()), where + guards.cause_of_break(cause)[:120]]
    compile.attributes[attr.GRAPH_BREAKS] = list(dict.fromkeys(breaks))[:MAX_BREAKS]


def _graph(call: Call) -> None:
    if compile := compiles.current():
        examples = call.get("example_inputs")  # not passed before torch 2.8
        shape = describe_inputs(call["gm"], call.instance.example_inputs() if examples is None else examples)
        compile.attributes[attr.COMPILE_INPUTS] = shape.text
        if variant := variants.compiling.get(compile):
            variant.shape, variant.shown_tensors = shape, dict(_renamed_inputs(call["gm"], variant.names))


def _subgraph(call: Call) -> Around:
    if compile := compiles.current():
        reason = call.get("reason")
        if reason is not None and reason.graph_break:
            note_break(compile, str(reason.reason), reason.user_stack)
        yield
        if variant := variants.compiling.get(compile):
            variants.note_guards(variant, {guard.name for guard in call.instance.guards})


_OUTPUT = "torch._dynamo.output_graph:OutputGraph"
HOOKS = [
    Hook("torch.compile.graph", f"{_OUTPUT}.call_user_compiler", _graph, ("gm",)),
    Hook("torch.compile.graph_break", f"{_OUTPUT}.compile_subgraph", _subgraph, ("reason",)),
]
