# For large tables: a network of about the size that AMD ships, trained for longer.
max_macs: 100000
samples: 200000
steps: 20000
learning_rate: 0.005
