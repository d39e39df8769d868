"""What the kernel compilers' readers share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from otel_llm_inference.capture.worker import compiles
from otel_llm_inference.capture.worker.compiles import Compile
from otel_llm_inference.patching.hook import Call
from otel_llm_inference.schema import attr

_TOKEN_NAME = re.compile(r"(?:^|_)(?<!per_)(?<!num_)(?<!max_)(?:tok|token|ids?|bos|eos|prompt|text)$", re.IGNORECASE)


@contextmanager
def compiling(kind: str, name: object, call: Call) -> Iterator[Compile]:
    """A compiler's entry points call one another. The outermost is the compile."""
    if (outer := compiles.current()) and outer.kind == kind:
        yield outer
        return
    with compiles.compiling(kind, {attr.FUNCTION: str(name)[:200]} if name else {}) as compile:
        yield compile
        compile.error = call.error


def may_be_token(argument: str) -> bool:
    """A kernel's constants are sizes and options, and only its name tells one that is not, such as `EOS_TOKEN_ID`."""
    return _TOKEN_NAME.search(argument) is not None


def name_of(function: object) -> str:
    """A kernel may be a function, or an object that is called."""
    return str(getattr(function, "__qualname__", None) or type(function).__qualname__)
