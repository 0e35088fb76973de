"""What takes timings: hipblaslt-bench, or a user's command or function."""
