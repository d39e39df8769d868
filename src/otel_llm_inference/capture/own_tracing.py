"""For an engine that sets up a global tracer provider of its own, which the launcher's would keep out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace

from otel_llm_inference.otel_setup import destinations, sdk_setup
from otel_llm_inference.patching.wrapper import Slot

_SERVICE = "OTEL_SERVICE_NAME"


@contextmanager
def caught(endpoint: str, scope: str) -> Iterator[list[Any]]:
    """After the block, the list has a tracer of the provider that the engine made, if ours is in that one's way."""
    providers: list[Any] = []
    tracers: list[Any] = []
    if (relay := destinations.relay) is None:
        yield tracers
        return
    slot = Slot(trace, "set_tracer_provider", providers.append, lambda: None)
    if is_ours := os.environ.get(_SERVICE) == sdk_setup.DEFAULT_SERVICE_NAME:  # the engine has a default too
        del os.environ[_SERVICE]
    try:
        yield tracers
    finally:
        slot.restore()
        if is_ours:
            os.environ[_SERVICE] = sdk_setup.DEFAULT_SERVICE_NAME
    for provider in providers:
        tracers.append(provider.get_tracer(scope))
        relay(endpoint, tracers[-1])
