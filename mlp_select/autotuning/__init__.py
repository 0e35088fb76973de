"""`autotune`, which stands where `triton.autotune` stood and learns from one key for the next."""
