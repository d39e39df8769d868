"""Forward steps, and the time of the loop that runs them."""
