"""The files in which a reporter keeps spans and metrics: a host's history, and the recordings of `run` and `save`."""
