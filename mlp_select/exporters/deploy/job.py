"""The job of `deploy`: put selectors into a copy of an installed library."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlp_select.errors import InputError, option
from mlp_select.exporters.deploy.folder import replaceable_files, write_deployment
from mlp_select.exporters.deploy.gain import expected_gain
from mlp_select.exporters.deploy.overrides import callers_workspace
from mlp_select.exporters.deploy.patch import Plan, patched_shards
from mlp_select.exporters.deploy.placement import Placement, place
from mlp_select.exporters.deploy.planning import plan_all, rival_of
from mlp_select.exporters.deploy.result import Deployment, SelectorResult
from mlp_select.files.text import PathLike
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.workspace import LEAST_WORKSPACE, PYTORCH_WORKSPACE
from mlp_select.inference.picker import require_gemm
from mlp_select.inference.selector import Selector
from mlp_select.tensile.stock import StockLibrary
from mlp_select.tensile.stock.call import parse_problem
from mlp_select.tensile.stock.catalogue import completed
from mlp_select.tensile.stock.lookup import leaves
from mlp_select.tensile.stock.version import too_old
from mlp_select.tensile.validation import LIBRARY_TYPE


def _place(
    selector: Selector, install: StockLibrary, gpu: Problem, workspace: int, for_network: int
) -> Placement:
    require_gemm(selector, "deploying")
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
