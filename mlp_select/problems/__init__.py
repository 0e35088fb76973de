"""The vocabulary, with no JAX: sizes, problem types, devices, kernels and their size predicates.

A space names the dimensions of a problem, and turns them into the inputs of a network.
"""
