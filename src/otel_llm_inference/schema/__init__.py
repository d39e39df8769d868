"""Every span, metric and attribute, declared once. The reference page is generated from this."""

from otel_llm_inference.schema import attr, metric, registry, span

__all__ = ["attr", "metric", "registry", "span"]
