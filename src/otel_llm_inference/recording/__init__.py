"""Telemetry with no servers: an embedded receiver, and the recording that it writes."""
