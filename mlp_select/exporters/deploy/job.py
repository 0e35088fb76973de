"""`deploy`, which puts selectors into a copy of an installed library, and its result."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlp_select.errors import InputError, first_few, option, raise_faults, within
from mlp_select.exporters.deploy.patch import (
    Plan,
    patched_shards,
    replaceable_files,
    write_deployment,
)
from mlp_select.exporters.deploy.placement import Placement, callers_workspace, place
from mlp_select.exporters.deploy.planning import Gain, expected_gain, plan_all, rival_of
from mlp_select.files.text import PathLike
from mlp_select.model.selector import Selector, require_gemm
from mlp_select.problems.constraints import unchecked_by_tensile
from mlp_select.problems.problem_type import Problem
from mlp_select.problems.workspace import LEAST_WORKSPACE, PYTORCH_WORKSPACE, as_bytes
from mlp_select.rocm.mlp_classification import LIBRARY_TYPE
from mlp_select.rocm.stock.conditions import parse_problem
from mlp_select.rocm.stock.folder import (
    MANIFEST,
    StockLibrary,
    completed,
    export_line,
    find_library,
    installs,
    open_library,
)
from mlp_select.rocm.stock.lookup import leaves
from mlp_select.rocm.stock.shard import too_old
from mlp_select.storage.loading import Selectors, load_all


@dataclass(frozen=True)
class SelectorResult:
    """What `deploy` did with one selector.

    Attributes:
        selector: The selector's folder, or its position among those given.
        problem: Its problem type and GPU.
        reason: Why it was skipped, or None if it was deployed.
        shard: The shard that holds its network.
        exact_entries: How many sizes got a fixed kernel.
        kernels: How many kernels its network picks among.
        network_rows: How many rows of the shard hold the network.
        gain: The expected change against the stock picks.
        notes: What the user should know, such as kernels that were left out.
    """

    selector: str
    problem: Problem
    reason: str | None = None
    shard: str | None = None
    exact_entries: int = 0
    kernels: int = 0
    network_rows: int = 0
    gain: Gain = field(default_factory=Gain)
    notes: tuple[str, ...] = ()

    @property
    def deployed(self) -> bool:
        """Whether the selector is in the folder."""
        return self.reason is None

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data, for JSON."""
        return {
            "selector": self.selector,
            "problem_type": self.problem.type_label,
            "gpu": self.problem.gpu_label,
            "deployed": self.deployed,
            "reason": self.reason,
            "shard": self.shard,
            "exact_entries": self.exact_entries,
            "kernels": self.kernels,
            "network_rows": self.network_rows,
            **self.gain._asdict(),
            "notes": list(self.notes),
        }


@dataclass(frozen=True)
class Deployment:
    """The result of `deploy`.

    Attributes:
        libpath: The folder that was written.
        library: The folder of the install that it was made from.
        workspace: The bytes of workspace that the exact entries were chosen for.
        entries: For each selector, whether it was `deployed`, or else the `reason`, and its `gain`.
        least_workspace: The bytes of workspace that every caller must give.
    """

    libpath: Path
    library: Path
    workspace: int
    entries: tuple[SelectorResult, ...]
    least_workspace: int = 0

    @property
    def line(self) -> str:
        """The shell command that makes hipBLASLt load the folder."""
        return export_line(self.libpath)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data, for JSON."""
        return {
            "libpath": str(self.libpath),
            "line": self.line,
            "library": str(self.library),
            "workspace": self.workspace,
            "least_workspace": self.least_workspace,
            "entries": [entry.to_dict() for entry in self.entries],
        }


def _place(
    selector: Selector, install: StockLibrary, gpu: Problem, workspace: int, for_network: int
) -> Placement:
    require_gemm(selector, "deploying")
    raise_faults(unchecked_by_tensile(selector.constraints, selector.solutions))
    if not gpu.agrees_with(selector.problem):
        raise InputError(f"it is for the GPU '{selector.problem.gpu_label}'")
    problem = completed(selector.problem | gpu, install)
    return place(selector, install.lookup(problem, workspace=workspace), for_network)


def _obstacle(placement: Placement, earlier: Mapping[str, Placement]) -> str | None:
    """Return why a selector that is for this library still cannot go into it, or None."""
    shard = placement.lookup.shard(placement.shard)
    if sign := too_old(shard):
        return (
            f"the install is too old to load a network, which needs ROCm 7.0 or later: {sign}. "
            "The exports to an override file and to TunableOp work from ROCm 6.4"
        )
    if any(leaf["type"] == LIBRARY_TYPE for leaf in leaves(shard.library, placement.lookup.call)):
        return f"{shard.path} has a network already, which is not ours; deploy from the install"
    for name, other in earlier.items():
        if other.lookup.shard(other.shard).path.parent != shard.path.parent:
            return (
                f"its GPU has another folder than that of {name}; "
                f"deploy once for each, with {option('gpu')}"
            )
        if rival_of(placement, other):
            return f"the library cannot tell its calls from those of {name}"
    return None


def _result(name: str, plan: Plan, check: bool) -> SelectorResult:
    placement, gain = plan.placement, expected_gain(plan)
    problem, notes = placement.selector.problem, (*placement.notes, *plan.notes)
    # `tune` has timed its selectors through the library, which is better evidence than a score.
    is_from_tune = bool(placement.selector.provenance.overrides)
    if check and gain.is_no_better and not is_from_tune:
        reason = (
            f"its held-out score is no better than the stock picks' ({gain.held_out_efficiency:.3f}"
            f" against {gain.stock_efficiency:.3f}, on {gain.held_out_sizes} sizes)"
        )
        return SelectorResult(name, problem, reason, gain=gain, notes=notes)
    if not (plan.tiers or plan.exact):
        reason = f"none of its kernels is sure to run within {option('workspace')}"
        if placement.overrides.exact_only:
            reason = "tune handed all of its sizes back to stock"
        return SelectorResult(name, problem, reason, gain=gain, notes=notes)
    if plan.tiers and not gain.held_out_sizes and not is_from_tune:
        notes += ("no held-out size has a timing of the stock pick, so the network is unproven",)
    kernels = len(placement.logit_of.keys() & set(plan.order[: plan.most_kernels]))
    counts = len(plan.exact), kernels, len(plan.tiers)
    return SelectorResult(name, problem, None, placement.shard, *counts, gain, notes)


def _usual_workspace(selectors: Sequence[Selector]) -> int:
    """Return the least that the selectors' callers are known to give, or else a default."""
    is_from_tune = any(selector.provenance.overrides for selector in selectors)
    default = PYTORCH_WORKSPACE if is_from_tune else LEAST_WORKSPACE
    return min(callers_workspace(selectors), default=default)


def deploy_selectors(
    selectors: Sequence[tuple[str, Selector]],
    output: PathLike,
    install: StockLibrary,
    *,
    workspace: int | None = None,
    gpu: str | None = None,
    check: bool = True,
    force: bool = False,
    link: bool = False,
    timed_with: Mapping[str, Any] | None = None,
) -> Deployment:
    """Do the work of `deploy`, for selectors that are loaded and named.

    `timed_with` are the options with which `tune` has timed the folder, which the manifest keeps.
    """
    if workspace is None:
        # The runtime passes over an exact entry that needs more than its caller gives, so entries
        # may count on the usual workspace. It never checks a network's pick, so that may not.
        workspace = _usual_workspace([selector for _, selector in selectors])
        for_network = min(workspace, LEAST_WORKSPACE)
    else:
        for_network = workspace
    replaces = replaceable_files(Path(output), install, force=force)
    device = parse_problem(None, gpu)
    entries: dict[int, SelectorResult] = {}
    placed: dict[int, Placement] = {}
    refused = []
    for i, (name, selector) in enumerate(selectors):
        try:
            placement = _place(selector, install, device, workspace, for_network)
        except InputError as error:
            entries[i] = SelectorResult(name, selector.problem, str(error))
            refused.append(f"{name}: {error}")
            continue
        last = placement
        if reason := _obstacle(placement, {selectors[j][0]: x for j, x in placed.items()}):
            entries[i] = SelectorResult(name, selector.problem, reason)
        else:
            placed[i] = placement
    if len(refused) == len(selectors):
        raise InputError("\n".join(refused))
    lookup = next(iter(placed.values()), last).lookup

    plans: dict[int, Plan] = {}
    while plans.keys() != placed.keys():  # Skipping one selector changes the others' plans.
        plans = plan_all(placed)
        entries |= {i: _result(selectors[i][0], plan, check) for i, plan in plans.items()}
        placed = {i: placement for i, placement in placed.items() if entries[i].deployed}

    architecture = lookup.call.device.architecture
    deployment = Deployment(
        Path(os.path.abspath(output)),  # noqa: PTH100 (A link in it is the user's name for it.)
        install.folders[architecture],
        workspace,
        tuple(entries[i] for i in sorted(entries)),
        for_network,
    )
    details = {x: deployment.to_dict()[x] for x in ("workspace", "least_workspace", "entries")}
    write_deployment(
        Path(output),
        install,
        architecture,
        patched_shards(plans.values()),
        link=link,
        replaces=replaces,
        details=details | ({"timed_with": dict(timed_with)} if timed_with else {}),
    )
    return deployment


log = logging.getLogger(__name__)


def _install(library: PathLike | StockLibrary | None) -> StockLibrary:
    if library is not None:
        return (library if isinstance(library, StockLibrary) else open_library(library)).source
    found = find_library()
    if found.manifest is None and (others := [x.root for x in installs()[1:] if not x.manifest]):
        log.warning(
            "deploying from %s, but there is another hipBLASLt in %s. PyTorch loads the one in its "
            "own wheel; name the one that your program loads with %s",
            found.root,
            first_few(others),
            option("library"),
        )
    return found.source


def _warn_of_lost_hand_backs(named: list[tuple[str, Selector]]) -> None:
    """Warn of selectors from an earlier release's `tune`, which did not record its hand-backs."""
    for name, selector in named:
        folder = Path(name).absolute().parent
        is_from_tune = (
            folder.name == "selectors" and (folder.parent / "library" / MANIFEST).exists()
        )
        if is_from_tune and not selector.provenance.overrides:
            log.warning(
                "%s does not record which sizes tune handed back to stock, so those may get slower "
                "kernels here. Run tune on %s again to record them",
                name,
                folder.parent,
            )


def deploy(
    selectors: Selectors,
    output: PathLike,
    *,
    library: PathLike | None = None,
    workspace: int | str | None = None,
    gpu: str | None = None,
    check: bool = True,
    force: bool = False,
    link: bool = False,
) -> Deployment:
    """Write a copy of an installed library that picks with these selectors, and needs no rebuild.

    In the copy, a measured size gets its best kernel, a size near the measured ones gets the
    network's pick, and any other size gets the stock pick. Sizes that `tune` handed back to stock
    stay with stock.

    Args:
        selectors: Selectors, their folders, or folders of those.
        output: The folder to write.
        library: The install's folder, which is never written to. By default it is looked for in
            `HIPBLASLT_TENSILE_LIBPATH`, below `ROCM_PATH`, and in PyTorch's wheel.
        workspace: The least workspace that any caller gives, in bytes or as text such as "64MiB".
            The default is 32 MiB, or less if the selectors record that their callers give less.
            Exact entries may use all that those are recorded to give.
        gpu: The GPU, such as "gfx942 304cu", if the selectors do not say or differ.
        check: Whether to skip a selector that is no better than stock on its held-out sizes.
        force: Whether `output` may hold other files.
        link: Whether to link to the install's unchanged files and not copy them. That saves space,
            but the folder then works only where the install has the same path.

    Returns:
        The folder, the shell `line` that switches it on, and what became of each selector.

    Raises:
        InputError: No selector is for this library, or `output` may not be written.

    Example::

        benchmarks = ms.read_benchmarks("bench.log", library="/opt/rocm")
        deployment = ms.deploy(ms.train(benchmarks).selector, "tuned", library="/opt/rocm")
        print(deployment.line)
    """
    named = load_all(selectors)
    # Another space is refused before the install is looked for, which may not even be there.
    if not any(selector.space.is_gemm for _, selector in named):
        with within(named[0][0]):
            require_gemm(named[0][1], "deploying")
    _warn_of_lost_hand_backs(named)
    return deploy_selectors(
        named,
        output,
        _install(library),
        workspace=None if workspace is None else as_bytes(workspace),
        gpu=gpu,
        check=check,
        force=force,
        link=link,
    )
