"""Where a V0 start-up begins and ends."""

from otel_llm_inference.capture import startup
from otel_llm_inference.engines.vllm.v0 import front_end, identity, scheduler
from otel_llm_inference.patching.hook import Around, Call, Hook


def _engine(call: Call) -> Around:
    if not identity.is_in_use():
        return
    startup.act_as("engine_core" if startup.inherited() else "program")  # a server's child inherits its start-up
    whole = call.get("vllm_config")
    key = identity.introduce(call["model_config"] if whole is None else whole.model_config)
    yield from startup.part(call)
    startup.end(key, call.error)
    if call.error is None:
        scheduler.adopt(call.instance, key)
        front_end.adopt(call.instance, key)


def _server(call: Call) -> None:
    """The server asks this just before it starts the engine's process, which must inherit the start-up."""
    startup.act_as("api_server")
    startup.begin()


def _client(call: Call) -> None:
    front_end.adopt_client(call.instance, identity.introduce(call["engine_config"].model_config))
    startup.forget()  # the engine's process will say when it is over


_CLIENT = "vllm.engine.multiprocessing.client:MQLLMEngineClient"
HOOKS = [
    Hook("vllm.v0.config", "vllm.engine.arg_utils:EngineArgs.create_engine_config", startup.configuring),
    Hook("vllm.v0.engine", "vllm.engine.llm_engine:LLMEngine.__init__", _engine),
    Hook("vllm.v0.server", f"{_CLIENT}.is_unsupported_config", _server),
    Hook("vllm.v0.client", f"{_CLIENT}.__init__", _client, ("engine_config",)),
]
