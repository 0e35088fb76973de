"""Write the logic file that a hipBLASLt build takes."""

from typing import Any

import numpy as np

from mlp_select.errors import first_few, option, quote, raise_faults
from mlp_select.files.yaml_files import dump_yaml
from mlp_select.model.network import Layer
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import Kernel
from mlp_select.rocm.logic_file import PROVENANCE, build_target, device_names
from mlp_select.rocm.mlp_classification import LIBRARY_TYPE, encode_node
from mlp_select.rocm.solutions import is_classic, rule_from_parameters
from mlp_select.rocm.types import operands

_NAME_KEYS = ("SolutionNameMin", "KernelNameMin", "CustomKernelName")


def is_retyped(text: str) -> bool:
    """Return whether Tensile's loader reads this text as a number or a boolean, even in quotes."""
    try:
        float(text)
    except ValueError:
        return text.lower() in ("true", "false", "yes", "no")
    return True


def export_errors(selector: Selector) -> list[str]:
    """Return why no logic file can be written for this selector, and what would help."""
    kernels = selector.solutions
    if bare := [kernel.name for kernel in kernels if kernel.parameters is None]:
        return [
            f"the parameters of {len(bare)} of {len(kernels)} kernels are unknown "
            f"({first_few(map(quote, bare), 1)}); "
            f"pass {option('solutions')} with their solutions or logic file"
        ]
    solutions = [kernel.parameters or {} for kernel in kernels]
    target, found = build_target(selector.device, kernels), []
    if not target.device.architecture:
        found.append(f"the solutions name no single architecture; pass {option('architecture')}")
    if not target.version:
        found.append(f"the solutions give no Tensile version; pass {option('tensile_version')}")
    if len({operands(solution["ProblemType"]) for solution in solutions}) > 1:
        found.append(f"the solutions differ in problem type; choose with {option('problem_type')}")
    names = [solution.get(key, "") for solution in solutions for key in _NAME_KEYS]
    names += [target.schedule, *target.device.names, *(kernel.name for kernel in kernels)]
    found += [
        f"Tensile's loader would not read the name {name!r} as text; "
        f"rename it, or leave it out with {option('exclude')}"
        for name in dict.fromkeys(map(str, names))
        if is_retyped(name)
    ]
    return found


def export_warnings(selector: Selector) -> list[str]:
    """Return what the user should know before building this selector's logic file."""
    kernels = selector.solutions
    solutions = [kernel.parameters or {} for kernel in kernels]
    target, found = build_target(selector.device, kernels), []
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
    if target.device.architecture == "gfx950" and "75a" not in " ".join(
        device_names(target.device)
    ):
        found.append(
            "on gfx950 the stock library answers before a file whose DeviceNames has no chip id; "
            f"pass {option('device_names', 'Device 75a0')}"
        )
    if target.device.cu_count is None:
        found.append(
            f"without {option('cu_count')} the network serves every {target.device.architecture} "
            "device, but an ordinary library for a device's exact CU count answers before it"
        )
    return found


def _in_runtime_order(selector: Selector) -> Selector:
    """Return a selector with the same picks, in which logit i scores solution i."""
    order = np.argsort(selector.table)
    dense = Layer(*(np.asarray(x)[..., order] for x in selector.network.dense))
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
    """Return the content of a selector's logic file."""
    raise_faults(export_errors(selector))
    selector = _in_runtime_order(selector)
    node, target = encode_node(selector), build_target(selector.device, selector.solutions)
    solutions = [kernel.parameters or {} for kernel in selector.solutions]
    problem_type = solutions[0]["ProblemType"]
    return dump_yaml(
        {
            "MinimumRequiredVersion": target.version,
            "LibraryType": LIBRARY_TYPE,
            "PerfMetric": "ExperimentalMLP",
            "ScheduleName": target.schedule,
            "ArchitectureName": target.device.architecture,
            "DeviceNames": device_names(target.device),
            "CUCount": target.device.cu_count,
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
