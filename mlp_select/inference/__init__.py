"""The selector, and picking with it as Tensile's runtime does."""
