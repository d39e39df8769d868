"""A diagnosis from recorded telemetry: `load` fills the `model`, `analysis` judges it, and `output` shows that."""
