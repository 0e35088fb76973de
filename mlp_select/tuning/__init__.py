"""What to time next, and the loop that times it."""
