"""Reads a launch's journals and turns their facts into spans and metrics. Knows no engine."""
