"""Turns files, and what Jaeger answers, into a `Recorded`."""
