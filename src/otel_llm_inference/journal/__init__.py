"""A fixed-size, memory-mapped ring of events: one for each process, read by the reporter."""
