"""What crosses from an engine's process to the reporter.

An event holds no engine object, no prompt and no token id. Times are monotonic nanoseconds; the journal stamps each
record with the moment at which it was written. Tags and the order of fields are the journal's format: never use a
tag again, and add a new field last, with a default.
"""

# ruff: noqa: F403
from otel_llm_inference.journal.events.base import *
from otel_llm_inference.journal.events.cache import *
from otel_llm_inference.journal.events.evidence import *
from otel_llm_inference.journal.events.lifetime import *
from otel_llm_inference.journal.events.lockstep import *
from otel_llm_inference.journal.events.outputs import *
from otel_llm_inference.journal.events.preparation import *
from otel_llm_inference.journal.events.requests import *
from otel_llm_inference.journal.events.server import *
from otel_llm_inference.journal.events.steps import *
from otel_llm_inference.journal.events.waste import *
