"""The engine core of vLLM V1, in which the scheduler runs."""
