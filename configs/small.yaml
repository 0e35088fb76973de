# For a tight dispatch path.
max_macs: 7000
