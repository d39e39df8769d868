"""A pure fold from events to one model of each noun: launch, engine, request, step and pool.

There is no clock, I/O or OpenTelemetry here. Time and evidence from outside come in as arguments, and an observer is
told what has happened but is never asked anything. The reporter, `top` and `blackbox` all use this one fold.
"""
