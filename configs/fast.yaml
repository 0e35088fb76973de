# This preset is for a quick look at new data. docs/benchmarks.md gives what it costs in quality.
max_macs: 15000
samples: 15000
trees: 24
steps: 1200
