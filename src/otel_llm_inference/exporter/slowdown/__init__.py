"""Slowdowns as spans and metrics, each with the cause that the evidence supports."""
