"""Reading and writing selectors: our own folder, and any of Tensile's files that picks kernels."""
