"""Tensile's files: the library node, logic files, runtime files and solutions files."""
