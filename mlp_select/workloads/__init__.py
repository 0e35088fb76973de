"""A workload says which GEMM sizes a program calls, and how often."""
