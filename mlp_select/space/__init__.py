"""A space names the dimensions of a problem, and turns them into the inputs of a network."""
