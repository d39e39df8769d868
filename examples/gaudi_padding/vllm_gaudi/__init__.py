"""A stand-in of our own writing. It borrows the names of the vllm-gaudi plugin, and none of its code."""
