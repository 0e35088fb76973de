"""The whole job of `tune`, from a workload to a checked result. workload.py reads top to bottom."""
