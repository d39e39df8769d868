"""Turns the state into spans and metrics."""
