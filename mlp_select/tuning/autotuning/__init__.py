"""`autotune`: one core that searches and remembers, and what Triton and JAX each add to it."""
