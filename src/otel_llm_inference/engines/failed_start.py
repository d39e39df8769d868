"""A program that dies while it starts an engine, at a point where no hook sees that."""

import re
import traceback

from otel_llm_inference.capture import startup, startup_errors
from otel_llm_inference.schema import span

# An error that has passed through one of these functions was raised while an engine was being made.
# Each is a module's name and a function's, with the part of start-up that it belongs to, if that has a span.
_STARTERS = {
    r"(vllm|sglang)(\.\S+)? <module>": span.IMPORTS,
    r"transformers\.(modeling_utils|models\.auto\.auto_factory) \S+\.from_pretrained": span.MODEL_LOAD,
    r"vllm\.(engine\.arg_utils|entrypoints\.(cli\.serve|openai\.api_server|launchers\.\S+)) \S+": None,
    r"vllm\.entrypoints\.llm LLM\.__init__": None,
    r"sglang\.(launch_server|cli\.serve|srt\.server_args) \S+": None,
    r"sglang\.srt\.entrypoints\.engine Engine\.__init__": None,
}
# These run once the engine is ready, and before its server takes any request.
_SERVER_SETUP = r"vllm\.entrypoints\.\S+ (build_app|init_app_state)"


def report(uncaught: BaseException) -> None:
    """The program may have wrapped the engine's error in one of its own."""
    for error in startup_errors.chain(uncaught, is_explicit=True):
        calls = _calls_of(error)
        if any(re.fullmatch(_SERVER_SETUP, each) for each in calls):
            startup.fail_after_all(error)
            return
        for pattern, part in _STARTERS.items() if startup.is_unfinished() else ():
            if any(re.fullmatch(pattern, each) for each in calls):
                startup.fail_early(error, part)
                return


def _calls_of(error: BaseException) -> list[str]:
    """The body of a module that `python -m` runs is no import, so it is left out."""
    calls = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module, function = getattr(frame.f_globals.get("__spec__"), "name", ""), frame.f_code.co_qualname
        is_main = frame.f_globals.get("__name__") == "__main__"
        calls.append(f"{module} {'main' if is_main and function == '<module>' else function}")
    return calls
