"""A pure fold from events to one model of each noun: engine, request, step and pool.

There is no clock, I/O or OpenTelemetry here. The exporter and the black box both read it.
"""
