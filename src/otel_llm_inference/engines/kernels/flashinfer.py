"""FlashInfer builds a module of kernels at its first use, which can take minutes."""

from pathlib import Path

from otel_llm_inference.engines.kernels import kernel
from otel_llm_inference.patching.hook import Around, Call, Hook


def _first_use(call: Call) -> Around:
    """This covers the wait for the lock too: one rank builds, and the others are held up as long."""
    spec = call.instance
    library = Path(spec.get_library_path())
    before = _modified(library)
    with kernel.compiling("flashinfer", spec.name, call) as compile:
        if getattr(spec, "is_aot", False):  # a module from a wheel is only loaded
            compile.counted = False
            yield
            return
        yield
        # ninja is run whether or not it has work, so only the library shows whether it had.
        compile.note_cache(hit=call.error is None and before is not None and _modified(library) == before)


def _modified(library: Path) -> int | None:
    try:
        return library.stat().st_mtime_ns
    except OSError:
        return None


def _ninja(call: Call) -> Around:
    with kernel.compiling("flashinfer", Path(call["ninja_file"]).parent.name, call) as compile:
        compile.counted = True  # even for a wheel's module, if that would not load
        yield


HOOKS = [
    Hook("flashinfer.load", "flashinfer.jit.core:JitSpec.build_and_load", _first_use, optional=True),
    Hook("flashinfer.build", "flashinfer.jit.core:run_ninja", _ninja, ("ninja_file",), optional=True),
]
