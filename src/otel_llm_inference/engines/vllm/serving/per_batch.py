"""The readers that run for each batch of outputs in an asynchronous front end. The extension has a twin of each."""

from operator import attrgetter
from typing import Any

from otel_llm_inference import launch, native
from otel_llm_inference.capture.server.hand_on import Streams
from otel_llm_inference.journal.events import OutputsHandedOn
from otel_llm_inference.patching.hot import ById

streams: ById[Streams] = ById()  # by output processor
_request_id = attrgetter("request_id")


def take_up(processor: Any, outputs: Any) -> Streams | None:
    if (found := streams.get(id(processor))) is not None:
        found.take_up(map(_request_id, outputs))
    return found


def handed_on(found: Streams, processor: Any, outputs: Any, result: Any, error: BaseException | None) -> None:
    found.done()


if native.extension is not None:
    native.extension.bind_server(Streams, streams, OutputsHandedOn.__struct_config__.tag, take_up, launch.record)
