"""Backends take the timings: hipBLASLt, a command of the user, or a Python function."""
