"""The model: Tensile's residual MLP, its Flax module, and the `Selector` that picks with it.

Start reading at `flax_module.py`, or at `network.py` for the same network on plain arrays.
"""
