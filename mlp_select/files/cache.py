"""The folder for what is kept between runs, and can be deleted at any time."""

import os
from pathlib import Path


def cache_folder() -> Path | None:
    """Return the folder, which is made if need be, or None if there is no home to write to."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mlp-select")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Compiled code in it gets executed.
    except (OSError, RuntimeError):
        return None
    return folder
