"""The flags and variables that the report, the runbooks and the dashboards tell a user to give an engine."""

import re

from otel_llm_inference.report.analysis.flags import FLAGS
from support.launching import CHECKOUT

_ADVICE = "docs/alerts.md", "docs/slow*.md", "docs/kv-cache.md", "docs/startup.md", "docs/compiles.md"
_ADVICE += "src/otel_llm_inference/report/analysis/**/*.py", "scripts/dashboards/*.py"
_OTHER_PROGRAMS = {"--compile-bytecode"}  # uv's
_ONLY_IN_DOCS = {"sglang": {"--enable-priority-scheduling"}}


def _in_advice(pattern):
    texts = (file.read_text() for files in _ADVICE for file in CHECKOUT.glob(files))
    return {found for text in texts for found in re.findall(pattern, text)}


def of(engine):
    return set(FLAGS[engine].values()) | _ONLY_IN_DOCS.get(engine, set())


def of_vllm_anywhere():
    """Any flag in a piece of advice is vLLM's, unless it is SGLang's or one of our own commands'."""
    commands = "".join(file.read_text() for file in CHECKOUT.glob("src/otel_llm_inference/cli/*.py"))
    ours = set(re.findall(r'"(--[a-z-]+)', commands))
    return (_in_advice(r"(?<![\w-])--(?!no-\{)[a-z][\w.-]*\w") - ours - _OTHER_PROGRAMS - of("sglang")) | of("vllm")


def variables_of_vllm():
    return _in_advice(r"\bVLLM_[A-Z_]*[A-Z]\b")
