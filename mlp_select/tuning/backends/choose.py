"""The one place that decides between hipBLASLt and a command."""

from mlp_select.tuning.backends.backend import Backend
from mlp_select.tuning.backends.command import CommandBackend
from mlp_select.tuning.backends.hipblaslt.backend import HipblasltBackend
from mlp_select.tuning.backends.options import BackendOptions


def choose_backend(options: BackendOptions) -> Backend:
    """Return the backend that `options` ask for. This starts no program."""
    return HipblasltBackend(options) if options.command is None else CommandBackend(options)
