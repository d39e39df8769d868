"""Records what a scheduler does: its requests, its steps and their KV cache blocks."""
