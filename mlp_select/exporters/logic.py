"""Export the logic file that a hipBLASLt build takes."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlp_select.data.formats.detect import read_solutions
from mlp_select.data.sources import Paths
from mlp_select.errors import InputError, option
from mlp_select.files.atomic import write_file
from mlp_select.files.text import PathLike
from mlp_select.model.selector import Selector, require_gemm
from mlp_select.problems.kernel import Kernel, match
from mlp_select.rocm.logic_file import Target, encode_logic, export_warnings

log = logging.getLogger(__name__)


def _with_solutions(selector: Selector, known: tuple[Kernel, ...]) -> Selector:
    """Add parameters to the kernels. One that had them in training keeps the rule learnt there."""
    kernels = []
    for kernel, i in zip(selector.solutions, match(selector.solutions, known), strict=True):
        if i < 0 or kernel.parameters is not None:
            kernels.append(kernel)
        else:
            rule = kernel.rule if kernel.identity else known[i].rule
            kernels.append(replace(known[i], name=kernel.name, rule=rule, index=kernel.index))
    unseen = [x for x, old in zip(kernels, selector.solutions, strict=True) if x.rule != old.rule]
    if restricted := sum(not kernel.rule.is_general for kernel in unseen):
        log.warning(
            "%d kernels reject some sizes, which training did not know; train with %s so that "
            "the network avoids them there and general kernels come first",
            restricted,
            option("solutions"),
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
    device_names: Sequence[str] | None = None,
) -> None:
    """Write the logic file for a hipBLASLt build.

    Args:
        selector: A selector of GEMM sizes.
        path: The file to write. Its name must end in `.yaml`.
        solutions: Files or folders with the kernels' parameters, if the selector lacks them.
        architecture: The GPU, such as "gfx942", if the solutions do not give it.
        cu_count: The `CUCount` of the shipped file that this one is to override.
        tensile_version: The version of Tensile, if the solutions do not give it.
        force: Whether to replace an existing file.
        device_names: The `DeviceNames` of the shipped file that this one is to override.

    Raises:
        InputError: The selector is of another space, or something that the file needs is unknown.

    Example::

        selector = ms.fit(ms.read_benchmarks("tuning/"))
        ms.export_logic(selector, "Logic/Experimental/gfx942_mlp.yaml", cu_count=304)
    """
    require_gemm(selector, "a logic file")
    path = Path(path)
    if path.suffix != ".yaml":
        raise InputError(f"{path}: the build finds a logic file only if its name ends in .yaml")
    if solutions:
        selector = _with_solutions(selector, read_solutions(solutions))
    target = Target(architecture, cu_count, device_names, tensile_version)
    selector = selector.replace(
        solutions=target.kernels(selector.solutions),
        problem=target.problem(selector.problem, selector.solutions),
    )
    write_file(path, encode_logic(selector), force=force)
    for warning in export_warnings(selector):
        log.warning("%s", warning)
