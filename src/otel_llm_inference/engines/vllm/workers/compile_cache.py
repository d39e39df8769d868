"""vLLM's own compile cache: the key that it looks under, and why that gave no model."""

import hashlib
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from otel_llm_inference.capture.worker import compiles
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.schema import attr

DIGEST_CHARACTERS = 10
_DECORATORS = "vllm.compilation.decorators"
_STARTED = time.time()
_key_parts: dict[str, str] = {}


def _settings_hashed(call: Call) -> Around:
    yield
    _key_parts.clear()
    if call.error is None:
        environment, config, *compiler = call.result
        _key_parts.update(environment=str(environment), config=str(config))
        if compiler:
            _key_parts["compiler"] = hashlib.sha256(str(compiler).encode()).hexdigest()


def _model_hashed(call: Call) -> Around:
    yield
    if call.error is None:
        _key_parts["code"] = call.result


def _load_saved_model(call: Call) -> Around:
    path = Path(call["aot_compilation_path"])  # KEY/RANK/model
    known: dict[str, AttributeValue] = {attr.CACHE_KEY: path.parents[1].name}
    if _key_parts:
        known[attr.CACHE_KEY_PARTS] = [f"{name}={digest[:DIGEST_CHARACTERS]}" for name, digest in _key_parts.items()]
    if not path.exists():
        compiles.missed_before("aot", known | {attr.CACHE_MISS_REASON: _why_absent(path.parents[1])})
        return
    with compiles.compiling("aot_load", known) as compile, _logged_errors() as errors:
        yield
        error = call.error or compile.error or next(iter(errors), None)
        compile.error = call.error
        compile.note_cache(hit=call.result is not None)
        if call.result is None:
            compile.attributes |= (why := _why_rejected(error))
            compiles.missed_before("aot", known | why)


@contextmanager
def _logged_errors() -> Iterator[list[BaseException]]:
    """vLLM swallows the error, and only warns of it. A filter is called while it is still being handled."""
    errors: list[BaseException] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and (error := sys.exception()) is not None:
            errors.append(error)
        return True

    logging.getLogger(_DECORATORS).addFilter(note)
    try:
        yield errors
    finally:
        logging.getLogger(_DECORATORS).removeFilter(note)
        errors.clear()  # their tracebacks hold the model that was half loaded


def _why_rejected(error: BaseException | None) -> dict[str, AttributeValue]:
    if "Source code has changed" in str(error):
        return {attr.CACHE_MISS_REASON: "source_changed"}
    said = compiles.describe_error(error)
    return {
        attr.CACHE_MISS_REASON: "load_failed",
        **({attr.CACHE_ERROR: ": ".join(filter(None, said))} if said else {}),
    }


def _why_absent(key: Path) -> str:
    """Other ranks, and other parts of this model, write here too. So only what an earlier start left is evidence."""
    if _any_older(key.glob("inductor_cache/*")):
        return "not_saved"
    return "key_changed" if _any_older(key.parent.glob("*/rank_*/model")) else "empty"


def _any_older(paths: Iterable[Path]) -> bool:
    for path in paths:
        with suppress(OSError):
            if path.stat().st_mtime < _STARTED:
                return True
    return False


def _graph_lookup(call: Call) -> Around:
    yield
    if (compile := compiles.current()) and not call.instance.disable_cache:
        compile.note_cache(hit=call.result is not None)
        folder = Path(getattr(call.instance, "cache_dir", ""))
        if key := next((each.parent.name for each in (folder, *folder.parents) if each.name.startswith("rank_")), None):
            compile.attributes.setdefault(attr.CACHE_KEY, key)


HOOKS = [
    Hook("vllm.compile_cache", "vllm.compilation.backends:CompilerManager.load", _graph_lookup, optional=True),
    Hook(
        "vllm.compile_cache.aot",
        f"{_DECORATORS}:_try_load_aot_compiled_fn",
        _load_saved_model,
        ("aot_compilation_path",),
        optional=True,
    ),
    Hook(
        "vllm.compile_cache.key", "vllm.compilation.caching:aot_compile_hash_factors", _settings_hashed, optional=True
    ),
    Hook("vllm.compile_cache.code", f"{_DECORATORS}:_model_hash_key", _model_hashed, optional=True),
]
