"""Taking timings: `Tuner`, the stages of a search, and `tune` and `autotune` on top of those."""
