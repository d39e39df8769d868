"""A diagnosis from recorded telemetry: files -> `Recorded` -> findings -> terminal, page, JSON or CSV."""
