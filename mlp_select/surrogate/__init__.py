"""The surrogate: a model that predicts how fast each kernel is on each problem."""
