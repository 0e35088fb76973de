"""Find the networks in a built runtime file, in MessagePack or YAML, and replace one."""

import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from mlp_select import limits
from mlp_select.errors import InputError, first_few, option, quote, raise_faults, within
from mlp_select.model.selector import Selector
from mlp_select.problems.elements import element_type
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.problem_type import Device, Problem, choose, listing
from mlp_select.rocm.mlp_classification import (
    LIBRARY_TYPE,
    decode_network,
    encode_node,
    logit_order,
    node_faults,
)
from mlp_select.rocm.predicates import rule_from_runtime
from mlp_select.rocm.types import Operands, name_prefix

log = logging.getLogger(__name__)

# A build copies these parameters into `sizeMapping` unchanged.
_SIZE_MAPPING = {
    "DepthU": "depthU",
    "GlobalSplitU": "globalSplitU",
    "GlobalReadVectorWidthA": "grvwA",
    "GlobalReadVectorWidthB": "grvwB",
    "MatrixInstruction": "matrixInstruction",
    "StaggerUMapping": "staggerUMapping",
    "StreamK": "streamK",
    "WorkGroup": "workGroup",
    "WorkGroupMapping": "workGroupMapping",
}


class _BuiltNetwork(NamedTuple):
    """A network in a runtime file."""

    node: dict[str, Any]
    selector: Selector
    solutions: list[dict[str, Any]]  # In the order of their logits.


def require_plain(document: object) -> None:
    """Refuse deep nesting and binary values, which MessagePack allows."""
    for _ in _mappings(document, "", limits.NESTING):
        pass


def _mappings(node: Any, path: str, depth: int) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Yield every mapping at or below `node`, with its key path."""
    limits.check(limits.NESTING - depth, limits.NESTING, "levels of nesting")
    if isinstance(node, dict):
        yield path, node
    elif not isinstance(node, list):
        raise InputError(f"{path or 'the file'} must be plain data, found {quote(node)}")
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        if not isinstance(child, float | int | str | None):
            step = f".{key}" if isinstance(node, dict) else f"[{key}]"
            yield from _mappings(child, path + step, depth - 1)


def is_runtime(document: Any) -> bool:
    """Return whether a document is a runtime file."""
    return isinstance(document, dict) and "library" in document and "solutions" in document


def operands_of(solution: dict[str, Any]) -> Operands:
    """Return the transposes and the element types of a built solution."""
    given = solution.get("problemType")
    get = given.get if isinstance(given, dict) else {}.get
    a, b, out, compute = (element_type(get(f"{x}Type")) for x in ("a", "b", "d", "compute"))
    return Operands(bool(get("transA")), bool(get("transB")), a, b, out, compute)


def _problem(solution: dict[str, Any]) -> Problem:
    tests = _mappings([solution.get("hardwarePredicate")], "", limits.NESTING)
    device = {str(test.get("type")): test.get("value") for _, test in tests}
    typed = operands_of(solution).problem if "problemType" in solution else Problem()
    cu_count = device.get("CUCount")
    return typed | Problem(
        family=name_prefix(str(solution.get("name"))),
        device=Device(
            str(device.get("Processor", "")), cu_count=cu_count if type(cu_count) is int else None
        ),
    )


def _decode(node: dict[str, Any], path: str, solutions: list[Any]) -> _BuiltNetwork:
    position_of = {
        solution["index"]: position
        for position, solution in enumerate(solutions)
        if isinstance(solution, dict) and type(solution.get("index")) is int
    }
    raise_faults(node_faults(node, path=f"{path}.", known=position_of, built=True))
    positions = [position_of[index] for index in node["table"]]
    order = logit_order(
        [solutions[i].get("libraryLogicIndex") for i in positions],
        [f"solutions[{i}].libraryLogicIndex" for i in positions],
    )
    kernels = []
    for position in (positions[i] for i in order):
        solution = solutions[position]
        with within(f"solutions[{position}].problemPredicate"):
            rule = rule_from_runtime(solution, operands_of(solution))
        name = solution.get("name") or f"solution {solution['index']}"
        kernels.append(Kernel(str(name), rule=rule, index=solution["index"]))
    used = [solutions[positions[i]] for i in order]
    table = tuple(solution["index"] for solution in used)
    network = decode_network(node["mlp"])
    return _BuiltNetwork(
        node, Selector(network, tuple(kernels), table, problem=_problem(used[0])), used
    )


def _networks(document: dict[str, Any]) -> list[_BuiltNetwork]:
    if not isinstance(solutions := document["solutions"], list):
        raise InputError(f"solutions must be a list, found {quote(solutions)}")
    nodes = list(_mappings(document["library"], "library", limits.NESTING))
    found = [_decode(x, path, solutions) for path, x in nodes if x.get("type") == LIBRARY_TYPE]
    if not found:
        lazy = [str(x.get("value")) for _, x in nodes if x.get("type") == "Placeholder"]
        names = first_few(name for name in lazy if "ExperimentalMLP" in name)
        hint = f"; with lazy loading it is in a file of its own: {names}" if names else ""
        hint = hint or "; for the picks of an installed library, name its folder"
        raise InputError(f"library holds no node of type {LIBRARY_TYPE}{hint}")
    return found


def decode_runtime(document: dict[str, Any], problem_type: str | None, gpu: str | None) -> Selector:
    """Return the file's only network, or the one that `problem_type` and `gpu` name."""
    selectors = [found.selector for found in _networks(document)]
    if len(selectors) > 1:
        chosen = choose((selector.problem for selector in selectors), problem_type, gpu)
        selectors = [selector for selector in selectors if selector.problem in chosen]
        if len(selectors) > 1:
            raise InputError(f"holds {len(selectors)} networks; choose one:\n{listing(chosen)}")
    return selectors[0]


def _name_scheme(name: str) -> list[str]:
    return re.findall(r"_([A-Z]+)", name)


def _is_built_as(kernel: Kernel, solution: dict[str, Any]) -> bool:
    """Return whether a built solution is this kernel.

    A build may name solutions by a scheme of its own. Then the launch parameters decide.
    """
    name = str(solution.get("name"))
    if name in (kernel.name, kernel.plain_name):
        return True
    built, given = solution.get("sizeMapping"), kernel.parameters
    if given is None or not isinstance(built, dict):
        return False
    pairs = [(given[x], built[y]) for x, y in _SIZE_MAPPING.items() if x in given and y in built]
    pairs.append(([given.get("MacroTile0"), given.get("MacroTile1"), 1], built.get("macroTile")))
    return _name_scheme(name) != _name_scheme(kernel.name) and all(x == y for x, y in pairs)


def _difference(selector: Selector, found: _BuiltNetwork) -> str | None:
    ours, theirs = selector.solutions, found.selector.kernels
    if not selector.problem.is_compatible(found.selector.problem):
        return f"the selector is for {selector.problem}, the file for {found.selector.problem}"
    if len(ours) != len(theirs):
        return f"the selector has {len(ours)} kernels, the file {len(theirs)}"
    for i, (kernel, solution) in enumerate(zip(ours, found.solutions, strict=True)):
        if not _is_built_as(kernel, solution):
            return f"kernel {i} is {kernel.name} in the selector, but {theirs[i]} in the file"
    return None


def replace_network(document: dict[str, Any], selector: Selector) -> None:
    """Put the selector's network into the one node of `document` that has the same kernels."""
    networks = _networks(document)
    differences = [_difference(selector, found) for found in networks]
    if differences.count(None) > 1:
        raise InputError("several networks have these kernels; use the files of a lazy build")
    if None not in differences:
        raise InputError(
            f"the kernels differ: {first_few(differences, 1)}. Retrain with {option('init')} on "
            f"this file and {option('keep_kernels', True)}, or export a logic file and rebuild"
        )
    found = networks[differences.index(None)]
    if tuple(kernel.plain_name for kernel in selector.solutions) != found.selector.kernels:
        log.warning("the build renamed the kernels; they were matched by their launch parameters")
    found.node["mlp"] = encode_node(selector)["mlp"]
