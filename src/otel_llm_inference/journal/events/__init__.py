"""The values that cross from an engine's process to the reporter.

A fact holds no engine object, no prompt and no token id. Times are monotonic nanoseconds; the journal
stamps each fact with the moment at which it was written. Class names and field order are part of the
journal's format: add new fields last, with a default.
"""

# ruff: noqa: F403
from otel_llm_inference.journal.events.base import *
from otel_llm_inference.journal.events.cache import *
from otel_llm_inference.journal.events.lifetime import *
from otel_llm_inference.journal.events.preparation import *
from otel_llm_inference.journal.events.requests import *
from otel_llm_inference.journal.events.steps import *
