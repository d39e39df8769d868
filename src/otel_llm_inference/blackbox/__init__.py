"""The flight record: what is kept of a crashed or stalled engine, and how it is read."""
