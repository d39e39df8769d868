"""What accelerator plugins add to vLLM's own hooks: their buckets, their padding and their misses."""
