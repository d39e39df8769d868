"""Where a vLLM start-up begins and ends, in the front end and in the engine core."""

import os
import sys
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture import place, startup
from otel_llm_inference.engines.vllm import configuration, identity
from otel_llm_inference.engines.vllm.core import per_step, scheduler
from otel_llm_inference.engines.vllm.serving import front_end, unseen
from otel_llm_inference.journal.events import EngineDescribed, EngineStopping
from otel_llm_inference.patching import errors
from otel_llm_inference.patching.hook import Around, Call, Hook

_SERVERS = "vllm.entrypoints.cli.serve", "vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.launcher"
_is_core_unseen = False
_last_instance: str | None = None


def _main_module() -> str | None:
    return getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None)


def act_as_front_end(is_async: bool) -> None:
    """`vllm bench` imports the server's modules too, but its engine is not asynchronous."""
    is_server = is_async and any(name in sys.modules or name == _main_module() for name in _SERVERS)
    startup.act_as("api_server" if is_server else "program")


def _parse_flags(call: Call) -> Around:
    """All of vLLM's commands share this parser, and only some start an engine."""
    if sys.argv[1:2] == ["serve"] or _main_module() in _SERVERS:
        yield from startup.parsing_flags(call)


def _configure(call: Call) -> Around:
    global _last_instance
    yield from startup.configuring(call)
    _last_instance = getattr(call.result, "instance_id", None)
    if call.error is None:
        unseen.configured(call.result)


def _start_servers(call: Call) -> Around:
    if _last_instance is not None:
        os.environ[identity.SERVED_VARIABLE] = _last_instance
        yield
        os.environ.pop(identity.SERVED_VARIABLE, None)


def _front_end(call: Call) -> Around:
    act_as_front_end(is_async=hasattr(call.instance, "generate"))
    # No context is attached here: the tasks that the front end starts would keep it for ever.
    startup.begin()
    engine = identity.introduce(call["vllm_config"])
    yield from startup.part(call)
    startup.end(engine, call.error)
    if call.error is None:
        front_end.adopt(call.instance.output_processor, engine, hasattr(call.instance, "output_handler"))


def _part_of_startup(call: Call) -> Around:
    with place.as_parent(startup.begin()):
        yield from startup.part(call)


def _server(call: Call) -> Around:
    startup.act_as("api_server")
    yield from _part_of_startup(call)
    if call.error is not None:  # as when its port is taken
        startup.end(None, call.error)


def _core_process(call: Call) -> Around:
    startup.act_as("engine_core")
    yield from startup.part(call)


def _worker_process(call: Call) -> Around:
    """Its caller logs an error and exits as if all were well."""
    startup.act_as("worker")
    yield from startup.part(call)


def _core(call: Call) -> Around:
    startup.act_as("engine_core")
    yield from _part_of_startup(call)
    startup.serving()
    if call.error is None:
        _adopt(call.instance.scheduler)


def _adopt(made: Any) -> None:
    engine = scheduler.adopt(made).engine
    launch.describe(EngineDescribed(engine, "settings", configuration.settings_of(made.vllm_config)))


def join_building() -> None:
    """For a process that is inside the core's constructor already."""
    global _is_core_unseen
    if startup.stage != "warmup":
        _is_core_unseen = True
        startup.act_as("engine_core")
        startup.begin()


def _scheduler_made(call: Call) -> None:
    """The core's constructor calls this next, so it stands in for that constructor's end."""
    global _is_core_unseen
    if _is_core_unseen:
        _is_core_unseen = False
        startup.serving()
        _adopt(call.instance)


def _shut_down(call: Call) -> None:
    # The core's own process calls this on its way out, with any fatal error still in flight.
    error = sys.exception() if hasattr(call.instance, "run_busy_loop") else None
    if error is None and getattr(getattr(call.instance, "model_executor", None), "is_failed", False):
        return  # a worker has died, which the reporter sees for itself. This is no orderly stop
    if hasattr(call.instance, "scheduler"):  # by now the configuration may have a new instance id
        engine = per_step.watch_of(call.instance.scheduler).engine
        launch.record(EngineStopping(engine, *errors.at_end(error)))


_CLIENT = "vllm.v1.engine.core_client:EngineCoreClient"
_WORKER_PROCESS = "vllm.v1.executor.multiproc_executor:WorkerProc"
HOOKS = [
    Hook("vllm.config", "vllm.utils.argparse_utils:FlexibleArgumentParser.parse_args", _parse_flags, optional=True),
    Hook("vllm.config", "vllm.engine.arg_utils:EngineArgs.create_engine_config", _configure),
    Hook("vllm.server", "vllm.entrypoints.launchers.launcher:setup_server", _server, optional=True),
    Hook("vllm.servers", "vllm.v1.utils:APIServerProcessManager.__init__", _start_servers, optional=True),
    Hook("vllm.engine", "vllm.v1.engine.llm_engine:LLMEngine.__init__", _front_end, ("vllm_config",)),
    Hook("vllm.async_engine", "vllm.v1.engine.async_llm:AsyncLLM.__init__", _front_end, ("vllm_config",)),
    Hook("vllm.client", f"{_CLIENT}.make_client", _part_of_startup),
    Hook("vllm.async_client", f"{_CLIENT}.make_async_mp_client", _part_of_startup, optional=True),
    Hook("vllm.core_launch", "vllm.v1.engine.utils:CoreEngineProcManager.__init__", _part_of_startup, optional=True),
    Hook("vllm.core_launch", "vllm.v1.engine.core:EngineCoreProc.__init__", _core_process, optional=True),
    Hook("vllm.executor", f"{_WORKER_PROCESS}.__init__", _worker_process, optional=True),
    Hook("vllm.core", "vllm.v1.engine.core:EngineCore.__init__", _core),
    Hook("vllm.core.joined", "vllm.v1.core.sched.scheduler:Scheduler.get_kv_connector", _scheduler_made, optional=True),
    Hook("vllm.core.shutdown", "vllm.v1.engine.core:EngineCore.shutdown", _shut_down),
]
