"""What adapters share of an API server: its HTTP layer, its event loop, and its handing on of outputs."""
