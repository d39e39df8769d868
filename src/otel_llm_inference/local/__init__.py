"""Telemetry with no servers: an embedded receiver, recordings, and what is read from them."""
