"""Limits on input, well above what tuning produces. docs/inputs.md lists them."""

from mlp_select.errors import InputError

MIB = 1 << 20

TABLE_BYTES = 2048 * MIB  # CSVs and logs are streamed, so they may be large.
TRACE_BYTES = 16384 * MIB  # This limits a PyTorch trace once it is decompressed.
DOCUMENT_BYTES = 256 * MIB  # This limits YAML, MessagePack, and other files once decompressed.
CONFIG_BYTES = 1 * MIB
LINE_CHARACTERS = 128 * MIB
NESTING = 64
ALIASED_VALUES = 10_000_000  # The aliases of one YAML file may stand for this many values.
PACKED_VALUES = 50_000_000  # One MessagePack file may hold this many values.
KERNELS = 1_000_000
CELLS = 1 << 28  # A table has one cell for each size and kernel.
SPARSE_CELLS = 1 << 26  # A table with more cells than this must be dense enough:
CELLS_FOR_A_TIMING = 100  # it may have this many cells for each timing.
MODEL_LAYERS = 10_000
WEIGHTS = 2_000_000  # This limits one network, and the length of any YAML or MessagePack list.
BLOCKS = 64
DIMENSIONS = 32
CONSTRAINTS = 100
CONSTRAINT_CHARACTERS = 1000
CATEGORIES = 1000  # Each category of a dimension is one more input of the network.


def check(count: int, limit: int, what: str) -> None:
    """Refuse a `count` of `what` that is past `limit`."""
    if count > limit:
        raise InputError(f"more than {limit:,} {what}, which is the limit")
