"""`opentelemetry-instrument` turns each OTEL_* name that it finds in this module into a flag."""

from otel_llm_inference.settings import VARIABLES

globals().update({variable: variable for variable in VARIABLES})
