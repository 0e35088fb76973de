"""From `Benchmarks` to a `Selector`. `fit.fit` reads top to bottom."""
