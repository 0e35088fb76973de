"""How good picks are: scores, baselines, cross-validation and comparison."""
