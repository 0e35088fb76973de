"""Keep compiled training code between runs, since compiling it takes longer than a small fit."""

import os
from contextlib import suppress
from pathlib import Path


def keep_compiled_code() -> None:
    """Turn on JAX's persistent cache, unless the user has set it. Call this before JAX is imported.

    Only the command line calls this, because a library should leave JAX's settings alone.
    """
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with suppress(OSError, RuntimeError):  # Without a home to write to, each run compiles.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mlp-select")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Its contents get executed.
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
