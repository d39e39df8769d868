"""The KV cache: its pools, who holds its blocks, and what its prefix cache keeps."""
