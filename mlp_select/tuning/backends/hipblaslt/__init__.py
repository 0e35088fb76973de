"""The backend that times the kernels of an installed hipBLASLt with `hipblaslt-bench`."""
