"""What a problem and a kernel are: spaces, sizes, problem types, devices and size predicates."""
