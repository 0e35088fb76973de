"""Write a copy of an installed library that picks with our networks.

`job` runs the steps in order. `placement` finds a selector's kernels in the library. `trust` bounds
the sizes that its network may answer, and `tiers` splits those into rows whose kernels can all run.
`planning` adds the exact entries and applies any `overrides`. `gain` compares the plan with the
stock picks, `patch` puts its rows into the shards, and `folder` writes the copy.
"""
