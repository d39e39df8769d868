"""The workers of vLLM V1, their model runners, and the executors that start them."""
