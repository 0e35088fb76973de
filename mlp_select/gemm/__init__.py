"""The vocabulary, with no JAX: sizes, problem types, devices, kernels and their size predicates."""
