"""The readers of files that hold timings, winners or calls. `detect.py` lists them all."""
