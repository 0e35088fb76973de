"""One module for each format that holds timings, winners or calls."""
