"""Starts programs through the real launcher, and reads what they send over OTLP."""
