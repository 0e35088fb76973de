"""A copy of an installed library that picks with our networks.

`placement` finds a selector's kernels in the library, `trust` bounds the sizes that its network
may answer, `tiers` splits those into rows whose kernels can all run, `planning` adds the exact
entries, `patch` puts the rows into shards, `gain` compares them with the stock picks, and `folder`
writes the copy.
"""
