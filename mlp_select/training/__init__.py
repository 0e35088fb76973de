"""From `Benchmarks` to a `Selector`. `fitting.fit` reads top to bottom."""
