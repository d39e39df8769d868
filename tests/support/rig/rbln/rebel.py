"""Stubs of what vllm-rbln needs from the vendor: its compiler, its device module and two kernels.

The compiler runs a graph as it is, and attention does nothing, so the tokens that come out mean nothing.
"""

import contextlib
import sys
import traceback
from types import ModuleType

import torch

__version__ = "0"
__path__ = []
compiled = []  # the compiler's own log


def rbln_backend(graph, inputs, **_):
    callers = [frame.name for frame in traceback.extract_stack() if "vllm_rbln/v1/worker" in frame.filename]
    tokens = next(each for each in inputs if each.dtype == torch.int32 and each.dim() == 2)
    compiled.append({"tokens": list(tokens.shape), "caller": callers[-1]})
    return graph.forward


def get_npu_name(device):
    return "RBLN-CR03"


def manual_seed(seed): ...


class CompileContext:
    def __init__(self, **_): ...

    def mark_static_address(self, *_): ...


def _module(name, **contents):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(contents, __path__=[])
    return module


for _name in "core", "ops", "ops.torch_custom_ops.attn", "ops.torch_custom_ops", "triton.language.extra":
    _module(f"rebel.{_name}")
_module("rebel.core.torch_compile", rbln_backend=rbln_backend)
_module("rebel.triton.language.extra.rbln", libdevice=None)
triton = _module("rebel.triton", jit=lambda kernel: kernel, language=_module("rebel.triton.language", constexpr=int))
flags, profiler = _module("rebel.flags", RBLN_PROFILER=False), _module("rebel.profiler")
torch.rbln = _module(
    "torch.rbln",
    is_available=lambda: False,
    is_dummy_device=lambda: True,
    capture_programs=lambda: contextlib.nullcontext([]),
    release_offload_temp_storage=lambda: 0,
)

_ARGUMENTS = (
    "(Tensor q, Tensor k, Tensor v, Tensor cache, Tensor scale, Tensor lengths, Tensor tables, Tensor unused, "
    "Tensor? sinks, Tensor? k_scale, Tensor? v_scale, ScalarType? cache_dtype) -> Tensor"
)
for _phase in "prefill", "decode":
    _kernel = f"rbln_custom_ops::flash_causal_attention_naive_{_phase}"
    torch.library.define(_kernel, _ARGUMENTS)
    # The cache is on the meta device and the rest is not, so one function serves for both.
    torch.library.impl(_kernel, "CompositeImplicitAutograd", lambda q, *_: torch.zeros_like(q))
