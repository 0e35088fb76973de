"""`weights.npz`: the network of a selector that Tensile's `library.yaml` cannot hold.

It is NumPy's archive of plain arrays. Nothing in it is pickled, so reading it runs no code.
"""

import io
from collections import Counter

import numpy as np

from mlp_select import limits
from mlp_select.errors import InputError, raise_faults, within
from mlp_select.gemm.sizes import INT32_MAX
from mlp_select.inference.selector import Selector
from mlp_select.network.checking import checked_network, from_named_arrays, named_arrays
from mlp_select.network.weights import Network
from mlp_select.space.features import feature_count


def network_to_write(selector: Selector) -> Network:
    """Return a selector's network in NumPy, once it is checked to fit its space and its table."""
    network = selector.network
    with within("the selector cannot be written"):
        raise_faults(
            f"table must hold each solution index once, from 0 up; found {index!r}"
            for index, uses in Counter(selector.table).items()
            if uses > 1 or type(index) is not int or not 0 <= index <= INT32_MAX
        )
        if (ranges := selector.ranges) is not None:
            if not selector.space.is_gemm:
                raise InputError("it has ranges, which only a selector of GEMM sizes can have")
            if not np.isfinite(np.hstack([ranges.linear1, ranges.res])).all():
                raise InputError("its ranges have biases that are not finite")
        return checked_network(network, feature_count(selector.space), len(selector.table))


def encode_weights(selector: Selector) -> bytes:
    """Return the content of a selector's weights file."""
    np.savez(file := io.BytesIO(), **named_arrays(network_to_write(selector)))  # type: ignore[arg-type]
    return file.getvalue()


def decode_weights(content: bytes, inputs: int, outputs: int) -> Network:
    """Return the network in a weights file, which must have this many features and logits."""
    import zipfile  # A GEMM selector loads sooner without it.
    import zlib

    try:
        with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as file:
            assert file.zip is not None
            unpacked = sum(entry.file_size for entry in file.zip.infolist())
            limits.check(unpacked, limits.DOCUMENT_BYTES, "bytes once decompressed")
            arrays = {name: np.asarray(file[name]) for name in file}
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"not an archive of plain NumPy arrays: {error}") from None
    raise_faults(
        f"{name} must be float32, found {array.dtype}"
        for name, array in arrays.items()
        if array.dtype.kind != "f"
    )
    try:
        return checked_network(from_named_arrays(arrays), inputs, outputs)
    except KeyError as error:
        raise InputError(f"the array {error} is missing") from None
