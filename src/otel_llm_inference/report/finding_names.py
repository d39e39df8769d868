"""The findings' names, which are public. Apart from the findings, so that `--help` imports little."""

# Within a severity, these come first, in this order. The rest go by the waiting that they caused.
GRAVEST = ("crash", "failed-startup", "stall", "leak")
NAMES = (
    *GRAVEST,
    "late-compile",
    "eager-fallback",
    "recompile",
    "recompile-limit",
    "slow-step",
    "preemption",
    "failed-request",
    "abandoned-request",
    "expired-lease",
    "failed-transfer",
    "slow-server",
    "failed-step",
    "failed-command",
    "warmup-gap",
    "incomplete-data",
    "compile-cache-miss",
    "slow-startup",
    "unused-bucket",
    "large-holder",
    "queueing",
    "interference",
    "prefix-cache",
    "slo",
)
ANY = "any"
