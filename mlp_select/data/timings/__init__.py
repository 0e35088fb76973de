"""Single timings as `tune` takes them, and the one way from those to `Benchmarks`."""
