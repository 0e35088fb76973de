"""The one thing that differs between the processes of a `jax.distributed` job."""

import jax


def is_first_process() -> bool:
    """Whether this process is the one that writes files and reports."""
    return jax.process_index() == 0
