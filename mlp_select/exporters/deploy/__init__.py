"""Write a copy of an installed library that picks with our networks.

`job` runs the steps in order. `placement` finds a selector's kernels in the library. `tiers` bounds
the sizes that its network may answer, and splits them into rows whose kernels can all run.
`planning` adds the exact entries, applies what `tune` decided, and compares the plan with the stock
picks. `patch` puts the rows into the shards, and writes the copy.
"""
