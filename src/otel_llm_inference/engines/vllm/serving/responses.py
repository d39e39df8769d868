"""Which response of vLLM's server a request is part of.

The server derives a request's id from the response's, differently at each endpoint. Requests are matched by id
and not by context, since a streamed response starts its requests outside the task that made their ids.
"""

import re
from collections import OrderedDict
from contextvars import ContextVar

from msgspec import Struct

from otel_llm_inference.patching.hook import Around, Call, Hook

# A client that hangs up before its request is started leaves its entry behind.
MAX_EXPECTED = 20_000
_V0_NUMBERED = re.compile(r"((?:cmpl|embd|pooling|classify|score|rerank)-.+)-\d+", re.DOTALL)


class Response(Struct, frozen=True):
    """One response of the server, which may be made of several requests."""

    id: str
    operation: str | None = None  # if the scheduler cannot tell


_expected: OrderedDict[str, tuple[Response, int]] = OrderedDict()  # with a count: clients may repeat an id
_base_id: ContextVar[str | None] = ContextVar("vllm.base_id", default=None)
_is_chat: ContextVar[bool] = ContextVar("vllm.is_chat", default=False)


def claim(request: str) -> Response:
    """Call this once for each request. One that the server did not make keeps its id."""
    if request not in _expected:
        return Response(request, "chat" if _is_chat.get() else None)
    response, count = _expected.pop(request)
    if count > 1:
        _expected[request] = response, count - 1
    return response


def _expect(request: str, response: str, is_chat: bool) -> None:
    _, count = _expected.get(request, (None, 0))
    _expected[request] = Response(response, "chat" if is_chat else None), count + 1
    if len(_expected) > MAX_EXPECTED:
        _expected.popitem(last=False)


def _keep_base_id(call: Call) -> Around:
    yield
    _base_id.set(call.result)


def _submit(call: Call) -> None:
    """A response's id is the endpoint's prefix, a dash and the base id. A request's may go on from there."""
    if (base := _base_id.get()) is not None:
        prefix, found, _ = call["request_id"].partition(f"-{base}")
        if found:
            _expect(call["request_id"], prefix + found, prefix == "chatcmpl")


def _begin_turn(call: Call) -> None:
    """The Responses endpoint has no base id, and numbers its turns."""
    _base_id.set(None)
    _expect(call["request_id"], call["request_id"].rpartition("_")[0], is_chat=True)


def _submit_to_v0(call: Call) -> None:
    request = call["request_id"]
    numbered = _V0_NUMBERED.fullmatch(request)
    _expect(request, numbered[1] if numbered else request, request.startswith(("chat-", "chatcmpl-")))


def _chat(call: Call) -> Around:
    _is_chat.set(True)
    yield
    _is_chat.set(False)


_ID = ("request_id",)
_ENGINE = "vllm.v1.engine.async_llm:AsyncLLM"
_BASE = "vllm.entrypoints.serve.engine.serving:BaseServing"
_RESPONSES = "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses"
_V0_BASE = "vllm.entrypoints.openai.serving_engine:OpenAIServing"
HOOKS = [
    Hook("vllm.response.base_id", f"{_BASE}._base_request_id", _keep_base_id, optional=True),
    Hook("vllm.response.generate", f"{_ENGINE}.generate", _submit, _ID),
    Hook("vllm.response.encode", f"{_ENGINE}.encode", _submit, _ID),
    Hook("vllm.response.turn", f"{_RESPONSES}._log_inputs", _begin_turn, _ID, optional=True),
    Hook("vllm.response.chat", "vllm.entrypoints.llm:LLM.chat", _chat),
    Hook("vllm.response.enqueue_chat", "vllm.entrypoints.llm:LLM.enqueue_chat", _chat, optional=True),
]
V0_HOOKS = [Hook("vllm.v0.response", f"{_V0_BASE}._log_inputs", _submit_to_v0, _ID, optional=True)]
