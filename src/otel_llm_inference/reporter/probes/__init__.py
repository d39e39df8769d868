"""Evidence that only the outside of an engine can get: /proc, NVML, stacks and a copy of its journals."""
