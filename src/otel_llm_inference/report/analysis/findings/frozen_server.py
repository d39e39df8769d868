"""What a stall of the API server was waiting for, and what to do about it."""

from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.wording import shortened
from otel_llm_inference.schema import attr

FOR_LOG = (
    "Whatever starts the server must keep reading its stdout and stderr, or send them to a file. "
    "In a container, check the log driver and whatever collects its logs."
)
_FOR_CODE = "Move that call off the event loop, or give it a timeout. The page and --json have the stacks."
_FOR_STOPPED = "Find what stopped that process: SIGSTOP, a debugger or a profiler."


def is_servers(stall: Span) -> bool:
    return stall.attributes.text(attr.STALL_KIND) == "server"


def _is_stopped(stall: Span) -> bool:
    return (stall.attributes.text(attr.STACKTRACE) or "").partition("\n")[0].endswith("which is stopped")


def evidence(stall: Span) -> list[str]:
    """Empty if only the stacks of all its threads can say."""
    known = stall.attributes
    if _is_stopped(stall):
        return [f"Process {known.integer(attr.PID)} was stopped."]
    said = []
    if known.text(attr.WAITING_FOR) == "log":
        said.append("It was writing to its log, and its stdout or stderr was full because nothing read it.")
    if function := known.text(attr.FUNCTION):
        file = "/".join((known.text(attr.FILE) or "").split("/")[-3:])
        said.append(f"Its event loop was in {shortened(function)} ({shortened(file, 80)}:{known.integer(attr.LINE)}).")
    return said


def advice(stall: Span) -> str:
    if _is_stopped(stall):
        return _FOR_STOPPED
    return FOR_LOG if stall.attributes.text(attr.WAITING_FOR) == "log" else _FOR_CODE
