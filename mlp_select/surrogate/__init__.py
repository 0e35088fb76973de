"""Surrogates, which are models of how fast each kernel is on each problem.

The teacher (`teacher.py`) labels problems for `fit`. The online model (`online.py`) guides `Tuner`.
"""
