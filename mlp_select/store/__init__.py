"""Selectors on disk: the folder that we write, and any Tensile file that holds a network."""
