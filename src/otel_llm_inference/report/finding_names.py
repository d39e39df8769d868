"""The findings' names, which are public. Apart from the findings, so that `--help` imports little."""

# Within a severity, these come first, in this order. The rest go by the waiting that they caused.
GRAVEST = ("crash", "failed-startup", "stall", "leak", "eager-fallback")
NAMES = (
    *GRAVEST,
    "late-compile",
    "recompile",
    "preemption",
    "failed-request",
    "warmup-gap",
    "incomplete-data",
    "compile-cache-miss",
    "slow-startup",
    "unused-bucket",
    "large-holder",
)
ANY = "any"
