"""Training turns `Benchmarks` into a `Selector`. Start reading at `fit.fit`."""
