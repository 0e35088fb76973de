# This preset is for large tables. Its network may reach the size that AMD ships, and trains longer.
max_macs: 100000
samples: 200000
steps: 20000
learning_rate: 0.005
