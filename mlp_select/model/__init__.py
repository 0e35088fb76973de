"""The residual MLP of Tensile: its weights, its forward pass and its Flax module.

The selector, and picking kernels with it in JAX and in NumPy.
"""
