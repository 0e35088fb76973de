"""The jobs of the commands `tune` and `check`. Start reading at `tune.py`."""
