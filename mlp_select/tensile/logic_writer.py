"""The logic file that a hipBLASLt build takes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from mlp_select.errors import InputError, first_few, quote, raise_faults
from mlp_select.files.yaml_writer import dump_yaml
from mlp_select.gemm.kernels import Kernel, Source
from mlp_select.inference.selector import Selector
from mlp_select.network.weights import Layer
from mlp_select.tensile.library import encode_node
from mlp_select.tensile.logic_reader import PROVENANCE
from mlp_select.tensile.rules import rule_from_parameters
from mlp_select.tensile.solutions import is_classic
from mlp_select.tensile.types import operands
from mlp_select.tensile.validation import LIBRARY_TYPE

_SCHEDULES = {
    "gfx906": "vega20",
    "gfx908": "arcturus",
    "gfx90a": "aldebaran",
    "gfx942": "aquavanjaram",
}
_NAME_KEYS = ("SolutionNameMin", "KernelNameMin", "CustomKernelName")
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")


def is_retyped(text: str) -> bool:
    """Whether Tensile's loader makes a number or a boolean of this text, even in quotes."""
    try:
        float(text)
    except ValueError:
        return text.lower() in ("true", "false", "yes", "no")
    return True


def build_target(kernels: Sequence[Kernel]) -> Source:
    """What the kernels' files agree on. Of several Tensile versions, the latest."""

    def agreed(field: str, unknown: Any) -> Any:
        values = {getattr(kernel.source, field) for kernel in kernels} - {unknown}
        return values.pop() if len(values) == 1 else unknown

    versions = (x.source.version for x in kernels if _VERSION.fullmatch(x.source.version))
    return Source(
        max(versions, key=lambda version: [int(x) for x in version.split(".")], default=""),
        agreed("schedule", ""),
        agreed("architecture", ""),
        agreed("devices", ()),
        agreed("cu_count", None),
    )


def retarget(kernels: Sequence[Kernel], **given: Any) -> tuple[Kernel, ...]:
    """The kernels with the fields of `Source` that the user gave, where they are not None."""
    given = {field: value for field, value in given.items() if value is not None}
    if (cu_count := given.get("cu_count", 1)) < 1:
        raise InputError(f"--cu-count must be at least 1, found {cu_count}")
    if not re.fullmatch(r"gfx[0-9a-f]{3,4}", wanted := given.get("architecture", "gfx000")):
        raise InputError(f"--architecture must look like gfx942, found {quote(wanted)}")
    found = build_target(kernels).architecture
    if found and given.get("architecture", found) != found:
        raise InputError(f"--architecture is {wanted}, but the solutions are for {found}")
    if not _VERSION.fullmatch(version := given.get("version", "0.0.0")):
        raise InputError(f"--tensile-version must look like 4.33.0, found {quote(version)}")
    return tuple(replace(x, source=replace(x.source, **given)) if given else x for x in kernels)


def export_errors(kernels: Sequence[Kernel]) -> list[str]:
    """Why no logic file can be written for these kernels, with the flag that would help."""
    if bare := [kernel.name for kernel in kernels if kernel.parameters is None]:
        return [
            f"the parameters of {len(bare)} of {len(kernels)} kernels are unknown "
            f"({first_few(map(quote, bare), 1)}); pass --solutions with their solutions or logic file"
        ]
    solutions = [kernel.parameters or {} for kernel in kernels]
    target, found = build_target(kernels), []
    if not target.architecture:
        found.append("the solutions name no single architecture; pass --architecture")
    if not target.version:
        found.append("the solutions give no Tensile version as x.y.z; pass --tensile-version")
    if len({operands(solution["ProblemType"]) for solution in solutions}) > 1:
        found.append("the solutions differ in problem type; train on one, with --problem-type")
    names = [solution.get(key, "") for solution in solutions for key in _NAME_KEYS]
    names += [target.schedule, *target.devices, *(kernel.name for kernel in kernels)]
    found += [
        f"Tensile's loader would not read the name {name!r} as text; rename or --exclude it"
        for name in dict.fromkeys(map(str, names))
        if is_retyped(name)
    ]
    return found


def export_warnings(kernels: Sequence[Kernel]) -> list[str]:
    """What the user should know before building a logic file with these kernels."""
    solutions = [kernel.parameters or {} for kernel in kernels]
    target, found = build_target(kernels), []
    if any(map(is_classic, solutions)):
        found.append(
            "these are classic Tensile solutions, which are not for hipBLASLt; "
            "tune with TensileLite to get a logic file that it builds"
        )
    if len({kernel.source.version for kernel in kernels}) > 1:
        found.append(
            f"the solutions come from several Tensile versions; build with {target.version}"
        )
    if any(x["ProblemType"] != solutions[0]["ProblemType"] for x in solutions):
        found.append(
            "the solutions' ProblemType mappings differ in detail; all get the first one's"
        )
    if target.cu_count is None:
        found.append(
            f"without --cu-count the network serves every {target.architecture} device, but an "
            "ordinary library for a device's exact CU count answers before it"
        )
    return found


def _in_runtime_order(selector: Selector) -> Selector:
    """The same picks, with logit i scoring the solution at position i."""
    order = np.argsort(selector.table)
    dense = Layer(*(np.asarray(x)[..., order] for x in jax.device_get(selector.network.dense)))
    return selector.replace(
        network=selector.network._replace(dense=dense),
        solutions=tuple(selector.solutions[i] for i in order),
        table=(),
    )


def _provenance(kernel: Kernel) -> dict[str, Any]:
    parameters = kernel.parameters or {}
    derived = rule_from_parameters(parameters, operands(parameters["ProblemType"]))
    lifted = derived.max_synchronised_tiles and not kernel.rule.max_synchronised_tiles
    noted = {"Name": kernel.name, "Identity": kernel.identity}
    return {**noted, "SynchronizerLimit": False} if lifted else noted


def encode_logic(selector: Selector) -> bytes:
    raise_faults(export_errors(selector.solutions))
    selector = _in_runtime_order(selector)
    node, target = encode_node(selector), build_target(selector.solutions)
    solutions = [kernel.parameters or {} for kernel in selector.solutions]
    problem_type = solutions[0]["ProblemType"]
    schedule = target.schedule or _SCHEDULES.get(target.architecture, target.architecture)
    return dump_yaml(
        {
            "MinimumRequiredVersion": target.version,
            "LibraryType": LIBRARY_TYPE,
            "PerfMetric": "ExperimentalMLP",
            "ScheduleName": schedule,
            "ArchitectureName": target.architecture,
            **({"DeviceNames": target.devices} if target.devices else {}),
            "CUCount": target.cu_count,
            "ProblemType": problem_type,
            "Library": {
                "problemFeatures": node["problemFeatures"],
                "mlp": node["mlp"],
                "table": [0, len(solutions)],
            },
            "Solutions": [
                {**solution, "ProblemType": problem_type, "SolutionIndex": position}
                for position, solution in enumerate(solutions)
            ],
            PROVENANCE: {"Kernels": list(map(_provenance, selector.solutions))},
        }
    )
