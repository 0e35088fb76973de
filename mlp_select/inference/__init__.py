"""The selector, and picking kernels with it in JAX and in NumPy."""
