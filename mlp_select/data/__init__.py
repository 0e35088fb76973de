"""`Benchmarks`, and the way to it: every reader returns long tables, which are merged and pivoted.

Start reading at `read.py`.
"""
