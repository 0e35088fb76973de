"""Benchmark files to `Benchmarks`, workloads to sizes, and the simulated example."""
