"""The files and logs of Tensile and hipBLASLt, and the library that ROCm installs.

The readers, the benchmark runner and the exporters all take this knowledge from here.
"""
