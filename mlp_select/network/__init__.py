"""Tensile's network: its features, its weights and forward pass, and the Flax module."""
