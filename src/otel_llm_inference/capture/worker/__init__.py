"""Records what a worker does: its warm-up, its compiles and its side of each step."""
