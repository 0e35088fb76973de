"""Export the `MLPClassification` library that Tensile loads.

It is written as `library.yaml`, or into a copy of a built runtime file in place of its network.
"""

import logging
from pathlib import Path

from mlp_select.errors import InputError, raise_faults, within
from mlp_select.files.atomic import write_file
from mlp_select.files.packed import ZLIB, is_packed, pack
from mlp_select.files.text import PathLike
from mlp_select.files.yaml_files import dump_yaml
from mlp_select.model.selector import Selector, require_gemm
from mlp_select.problems.constraints import unchecked_by_tensile
from mlp_select.rocm.mlp_classification import encode_node
from mlp_select.rocm.runtime_file import is_runtime, replace_network
from mlp_select.storage.loading import read_document

log = logging.getLogger(__name__)


def encode_library(selector: Selector) -> bytes:
    """Return the file's content. It is the same as that in the selector's folder."""
    content = dump_yaml(encode_node(selector))
    if selector.ranges is not None:
        log.warning(
            "the library holds the network without its %d size ranges, so past Tensile's clamp it "
            "can pick other kernels than the selector does",
            len(selector.ranges.boxes),
        )
    if unchecked_by_tensile(selector.constraints, selector.solutions):
        log.warning("the library holds the network alone, so it can pick against the constraints")
    return content


def export_runtime(
    selector: Selector, path: PathLike, *, into: PathLike, force: bool = False
) -> None:
    """Write a copy of the built runtime file `into`, with only its network replaced.

    Args:
        selector: A selector with that file's kernels, in the same order. Fine-tuning the file's own
            network gives one.
        path: The file to write. Its ending chooses `.dat`, `.dat.zlib` or `.yaml`.
        into: The runtime file to copy.
        force: Whether to replace an existing file.

    Raises:
        InputError: The selector is of another space, or no network of the file has its kernels.

    Example::

        config = ms.Config(keep_kernels=True)
        selector = ms.fit(ms.read_benchmarks("retuning/"), config, init=ms.load("built.dat"))
        ms.export_runtime(selector, "new.dat", into="built.dat")
    """
    require_gemm(selector, "a runtime file")
    raise_faults(unchecked_by_tensile(selector.constraints, selector.solutions))
    path, into = Path(path), Path(into)
    with within(into):
        document = read_document(into)
        if not is_runtime(document):
            raise InputError("not a runtime file, which has the keys solutions and library")
        replace_network(document, selector)
    if not path.name.lower().endswith((".dat", ".msgpack", ".dat.zlib", ".yaml")):
        raise InputError(f"{path}: the name of a runtime file must end in .dat, .dat.zlib or .yaml")
    if path.with_name(path.name + ZLIB).exists():
        log.warning("the runtime loads %s%s, which lies beside it, in its place", path, ZLIB)
    content = pack(document, path.name) if is_packed(path) else dump_yaml(document)
    write_file(path, content, force=force)
