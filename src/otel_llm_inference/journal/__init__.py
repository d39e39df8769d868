"""A fixed-size, memory-mapped ring of facts: one for each process, read by the reporter."""
