"""How good picks are: scores, baselines, comparisons, explanations and the report."""
