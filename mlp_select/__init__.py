"""Train a small network that picks the fastest GPU kernel, for hipBLASLt, Triton or your own code.

Names are imported on first use, so that inference never loads the training libraries and
`mlp-select --help` never loads JAX.
"""

import lazy_loader

__version__ = "0.1.0"

# The public names are those of __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
