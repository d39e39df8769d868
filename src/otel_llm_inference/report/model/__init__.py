"""What a recording holds: its requests, steps, compiles and start-ups, and the figures that they give."""
