"""Workloads, which say what GEMMs a program calls and how often.

They come from call logs, size lists, PyTorch traces and model configs.
"""
