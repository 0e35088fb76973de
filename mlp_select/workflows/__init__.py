"""Whole jobs, which are the same from Python and from the command line."""
