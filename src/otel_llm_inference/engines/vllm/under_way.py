"""vLLM loads its plugins in the middle of building a worker or an engine core, too late to wrap that call."""

import sys
import traceback
from dataclasses import replace
from typing import Any

from otel_llm_inference.engines.vllm import start
from otel_llm_inference.engines.vllm.workers import worker
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Hook


def catch_up() -> None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        running = frame.f_globals.get("__name__"), frame.f_code.co_name
        if running == ("vllm.v1.worker.worker_base", "init_worker"):
            _hook_rays_copies(frame.f_locals["self"], "WorkerWrapperBase", worker.HOOKS)
            worker.join_building(frame.f_locals["self"])
            return
        if running == ("vllm.v1.engine.core", "__init__"):
            _hook_rays_copies(frame.f_locals["self"], "EngineCore", start.HOOKS)
            start.join_building()
            return


def _hook_rays_copies(actor: Any, base: str, hooks: list[Hook]) -> None:
    """Ray gives an actor's class a copy of every method, which no hook on a base class sees."""
    for hook in hooks if "__ray_actor_class__" in vars(type(actor)) else ():
        owner, _, name = hook.target.partition(":")[2].rpartition(".")
        # Asked of the class: a wrapper that has no worker yet recurses without end on a name that it lacks.
        if owner == base and name != "__init__" and hasattr(type(actor), name):
            patcher.apply_to_object(actor, [replace(hook, target=name)])
