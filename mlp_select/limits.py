"""Limits on input, well above what tuning produces. docs/inputs.md lists them."""

from mlp_select.errors import InputError

MIB = 1 << 20

TABLE_BYTES = 2048 * MIB  # CSVs and logs, which are streamed
DOCUMENT_BYTES = 256 * MIB  # YAML and MessagePack, and any file once decompressed
CONFIG_BYTES = 1 * MIB
LINE_CHARACTERS = 128 * MIB
NESTING = 64
ALIASED_VALUES = 10_000_000  # values that the aliases of one YAML file stand for
PACKED_VALUES = 50_000_000  # values in one MessagePack file
KERNELS = 200_000
CELLS = 1 << 28  # sizes times kernels
WEIGHTS = 2_000_000  # of one network, and the length of any YAML or MessagePack list
BLOCKS = 64


def check(count: int, limit: int, what: str) -> None:
    """Refuse a `count` of `what` that is past `limit`."""
    if count > limit:
        raise InputError(f"more than {limit:,} {what}, which is the limit")
