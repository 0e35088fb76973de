# This preset is for programs in which the time to pick a kernel matters.
max_macs: 7000
