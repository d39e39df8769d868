"""Python's garbage collector, which would walk a large recording again and again and find nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.freeze()  # or it would be walked at the next allocation, and taken apart piece by piece at exit
            gc.enable()
