"""The readers of files that hold timings, winners or calls. `formats` lists them all."""
