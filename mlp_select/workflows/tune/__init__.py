"""The job of `tune`, for a workload and an install, or for kernels of the user's own."""
