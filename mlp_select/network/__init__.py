"""The residual MLP of Tensile: its weights, its forward pass and its Flax module."""
