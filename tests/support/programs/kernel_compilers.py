"""Each kernel compiler's own code, with no GPU, in a step of a toy engine. It prints what they say that they did."""

import json
import os
import threading
import time
from pathlib import Path
from unittest.mock import MagicMock

import cutlass
import cutlass.cute as cute
import tilelang
import tilelang.language as T
import torch
import triton
import triton.language as tl
from flashinfer.jit import core as flashinfer_jit
from triton.backends.compiler import GPUTarget
from vllm.model_executor.warmup import jit_warmup_triton_helper as vllm_warmup

from otel_llm_inference import Engine

benchmarks = []
vllm_warmup.triton = triton  # with no GPU, vLLM has a placeholder there
triton.runtime.driver.set_active(MagicMock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))


def time_it(launch, quantiles):
    """In place of the device's timer. Together, a tuning's calls pass the stall limit."""
    launch()
    time.sleep(2 if engine_is_ready else 0)
    benchmarks.append(launch)
    return [len(benchmarks)] * len(quantiles)


@triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32)], key=["count"], do_bench=time_it)
@triton.jit
def clear(pointer, count, BLOCK: tl.constexpr):
    tl.store(pointer + tl.arange(0, BLOCK), 0.0, tl.arange(0, BLOCK) < count)


def tuned(count):
    clear.run(torch.zeros(64), count, grid=(1,), warmup=True)


@triton.jit
def fill(pointer, BLOCK: tl.constexpr):
    tl.store(pointer + tl.arange(0, BLOCK), 1.0)


def warm_in_pool(blocks):
    """As vLLM warms its kernels. Triton's listener has the true times, and holds each compile until all are running."""
    heard, together = {}, threading.Barrier(len(set(blocks)))

    def listen(*, src, times, cache_hit, **_):
        heard[f"BLOCK={src.constants[(1,)]}"] = {"seconds": times.total / 1e6, "is_hit": cache_hit}
        together.wait(60)

    def submit():
        for block in blocks:
            fill.warmup(torch.float32, BLOCK=block, grid=(1,))
            fill.device_caches.clear()  # so that a repeated one reaches the pool, which drops it

    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = listen
        vllm_warmup.compile_triton_warmup(submit, len(blocks))
    return heard


@cute.kernel
def empty_kernel():
    pass


@cute.jit
def launch_empty():
    empty_kernel().launch(grid=(1, 1, 1), block=(32, 1, 1))


@cute.jit
def on_the_host(number: cutlass.Int32):
    pass


@tilelang.jit(target="c", execution_backend="cython")
def doubling(size):
    @T.prim_func
    def double(values: T.Tensor((size,), "float32")):
        with T.Kernel(1):
            for at in T.serial(size):
                values[at] = values[at] * 2

    return double


def flashinfer_module():
    """Built by FlashInfer's ninja file, from C++. Empty libraries take the place of CUDA's."""
    source = Path("module.cpp").resolve()
    if not source.exists():
        source.write_text("int answer() { return 42; }")
        for name in "cuda", "cudart":
            Path(f"lib{name}.a").write_text("!<arch>\n")
    return flashinfer_jit.gen_jit_spec("toy_module", [source], extra_ldflags=[f"-L{os.getcwd()}"]).build_and_load()


engine, engine_is_ready = Engine("toy", model="kernels"), False
with engine.warmup():
    tuned(16)
    pooled = warm_in_pool([16, 32, 32, 64])
engine_is_ready = True
engine.add_request("only", prompt_tokens=1, max_tokens=20)
values = torch.ones(4)
for work in (
    lambda: tuned(16),
    lambda: tuned(33),
    lambda: cute.compile(launch_empty),
    lambda: [on_the_host(1), on_the_host(1)],
    lambda: [doubling(4)(values), doubling(4)(values)],
    flashinfer_module,
    flashinfer_module,
):
    with engine.step(decode=["only"]):
        work()
engine.finish_request("only", reason="length")
result = {"tunings": len(clear.cache), "benchmarks": len(benchmarks), "values": values.tolist(), "pooled": pooled}
print("RESULT", json.dumps(result))
