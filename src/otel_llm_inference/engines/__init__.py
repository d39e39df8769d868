"""The only place that knows engines. An adapter is loaded when the package that it hooks is imported."""

import atexit
import sys
from functools import partial
from importlib import import_module

from otel_llm_inference.engines import outside
from otel_llm_inference.patching import import_clock
from otel_llm_inference.patching.guard import guard
from otel_llm_inference.patching.imports import when_imported

# The package whose import is awaited -> the adapter, a module with a list named HOOKS.
# One whose hooks depend on the release also has `hooks_for(package)`. `doctor` calls that with a stand-in that
# has only `__name__`, `__path__` and `__version__`, and then `later_hooks(hooks)` if there is one.
ADAPTERS = {
    "cutlass": f"{__name__}.kernels.cutedsl",
    "flashinfer": f"{__name__}.kernels.flashinfer",
    "flydsl": f"{__name__}.kernels.flydsl",
    "rtp_llm": f"{__name__}.rtp_llm",
    "sglang": f"{__name__}.sglang",
    "tilelang": f"{__name__}.kernels.tilelang",
    "torch": f"{__name__}.torch",
    "transformers": f"{__name__}.transformers",
    "triton": f"{__name__}.kernels.triton",
    "vllm": f"{__name__}.vllm",
    "vllm_gaudi": f"{__name__}.vllm_plugins.gaudi",
    "vllm_rbln": f"{__name__}.vllm_plugins.rbln",
    "vllm.worker.habana_model_runner": f"{__name__}.vllm_plugins.habana_fork",
    "vllm.worker.hpu_model_runner": f"{__name__}.vllm_plugins.habana_fork",
}


def install() -> None:
    import_clock.start(list(ADAPTERS))
    for package, adapter in ADAPTERS.items():
        when_imported(package, package, partial(_load, adapter))
    outside.install()
    atexit.register(_note_failed_start)  # It runs before the launch's own function, which was registered earlier.


def _note_failed_start() -> None:
    if isinstance(error := getattr(sys, "last_value", None), Exception) and not hasattr(sys, "ps1"):
        from otel_llm_inference.engines import failed_start

        guard("startup.failure").run(failed_start.report, error)


def _load(adapter: str, package: object) -> None:
    from otel_llm_inference.patching import (
        patcher,  # here and below: a process with no engine need not load these
    )

    module = import_module(adapter)
    patcher.apply_on_import(module.hooks_for(package) if hasattr(module, "hooks_for") else module.HOOKS)


def uninstall() -> None:
    from otel_llm_inference.capture import dump_channel, startup
    from otel_llm_inference.patching import patcher

    atexit.unregister(_note_failed_start)
    outside.uninstall()
    patcher.remove_all()
    startup.forget()
    dump_channel.close()
