"""Files for hipBLASLt: a logic file to build, or a built runtime file with a new network."""

import logging
from dataclasses import replace
from pathlib import Path

from mlp_select.data.reading import Paths, read_solutions
from mlp_select.errors import InputError, within
from mlp_select.files.atomic import write_file
from mlp_select.files.text import PathLike, ending
from mlp_select.files.yaml_writer import dump_yaml
from mlp_select.kernels import Kernel, match
from mlp_select.processes import is_first_process
from mlp_select.selector import Selector
from mlp_select.store.loading import MSGPACK_ENDINGS, read_document
from mlp_select.tensile import runtime
from mlp_select.tensile.logic_writer import cautions, encode_logic, retarget

log = logging.getLogger(__name__)


def _with_solutions(selector: Selector, known: tuple[Kernel, ...]) -> Selector:
    """A kernel that had parameters in training keeps its rule, which the data may have eased."""
    kernels = []
    for kernel, i in zip(selector.solutions, match(selector.solutions, known), strict=True):
        if i < 0 or kernel.parameters is not None:
            kernels.append(kernel)
        else:
            rule = kernel.rule if kernel.identity else known[i].rule
            kernels.append(replace(known[i], name=kernel.name, rule=rule))
    unseen = [x for x, old in zip(kernels, selector.solutions, strict=True) if x.rule != old.rule]
    if restricted := sum(not kernel.rule.is_general for kernel in unseen):
        log.warning(
            "%d kernels reject some sizes, which training did not know; train with --solutions so "
            "that the network avoids them there and general kernels come first",
            restricted,
        )
    return selector.replace(solutions=tuple(kernels))


def export_logic(
    selector: Selector,
    path: PathLike,
    *,
    solutions: Paths = (),
    architecture: str | None = None,
    cu_count: int | None = None,
    tensile_version: str | None = None,
    force: bool = False,
) -> None:
    """Write the logic file for a hipBLASLt build.

    `solutions` are files or folders with the parameters that the selector lacks. `architecture`
    and `tensile_version` are needed only if the solutions do not give them.
    """
    path = Path(path)
    if path.suffix != ".yaml":
        raise InputError(f"{path}: the build finds a logic file only if its name ends in .yaml")
    if solutions:
        selector = _with_solutions(selector, read_solutions(solutions))
    kernels = retarget(
        selector.solutions, architecture=architecture, cu_count=cu_count, version=tensile_version
    )
    content = encode_logic(selector.replace(solutions=kernels))
    if is_first_process():
        write_file(path, content, force=force)
        for caution in cautions(kernels):
            log.warning("%s", caution)


def export_runtime(
    selector: Selector, path: PathLike, *, into: PathLike, force: bool = False
) -> None:
    """Write a copy of the built runtime file `into`, with only its network replaced.

    The selector must have that file's kernels, in the same order.
    """
    path, into = Path(path), Path(into)
    with within(into):
        document = read_document(into)
        if not runtime.is_runtime(document):
            raise InputError("not a runtime file, which has the keys solutions and library")
        runtime.replace_network(document, selector)
    if path.suffix.lower() not in (*MSGPACK_ENDINGS, ".yaml"):
        raise InputError(f"{path}: the name of a runtime file must end in .dat or .yaml")
    content = runtime.pack(document) if ending(path) in MSGPACK_ENDINGS else dump_yaml(document)
    if is_first_process():
        write_file(path, content, force=force)
