# The defaults, written out. Copy this file to start your own; docs/training.md explains each key.
blocks: null
encoder: null
max_macs: null
max_kernels: null
keep_kernels: false
require_parameters: true
samples: 60000
trees: 90
steps: null
batch_size: 256
learning_rate: 0.01
weight_decay: 0.2
temperature: 0.02
regret_weight: 20.0
seed: 0
holdout: 0.2
folds: null
