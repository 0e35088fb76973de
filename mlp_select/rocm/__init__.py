"""Tensile's files: the library node, logic files, runtime files and solutions files.

How hipBLASLt describes a call: in its logs, as arguments, and as columns of output.

The readers, the benchmark runner and the exporters all take this knowledge from here.
"""
