"""What runs inside an engine's process and knows no engine: the recorders that the adapters call."""
