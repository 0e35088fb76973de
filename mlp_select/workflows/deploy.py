"""The job of `deploy`: selectors into a copy of an installed library."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlp_select.errors import InputError, option
from mlp_select.exporters.deploy.folder import replaceable_files, write_deployment
from mlp_select.exporters.deploy.gain import Gain, expected_gain
from mlp_select.exporters.deploy.patch import Plan, patched_shards
from mlp_select.exporters.deploy.placement import Placement, place
from mlp_select.exporters.deploy.planning import Wishes, plan_all, rival_of
from mlp_select.files.text import PathLike
from mlp_select.gemm.problem import Problem
from mlp_select.gemm.workspace import LEAST_WORKSPACE, as_bytes
from mlp_select.inference.selector import Selector
from mlp_select.store.loading import Selectors, load_all
from mlp_select.tensile.stock import StockLibrary, find_library, open_library
from mlp_select.tensile.stock.call import parse_problem
from mlp_select.tensile.stock.catalogue import completed
from mlp_select.tensile.stock.folder import LIBPATH
from mlp_select.tensile.stock.lookup import leaves
from mlp_select.tensile.stock.version import too_old
from mlp_select.tensile.validation import LIBRARY_TYPE


@dataclass(frozen=True)
class Entry:
    """What became of one selector."""

    selector: str
    problem: Problem
    reason: str | None = None  # why it was skipped
    shard: str | None = None
    exact_entries: int = 0
    kernels: int = 0  # of its network
    network_rows: int = 0
    gain: Gain = field(default_factory=Gain)
    notes: tuple[str, ...] = ()

    @property
    def deployed(self) -> bool:
        return self.reason is None

    def to_dict(self) -> dict[str, Any]:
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
    """The result of `deploy`: the folder, the `line` that switches it on, and its `entries`.

    There is an entry for each selector. It says whether that was `deployed`, or else the `reason`;
    `to_dict()` adds the expected change against the stock picks.
    """

    libpath: Path
    library: Path  # the install that it was made from
    workspace: int
    entries: tuple[Entry, ...]

    @property
    def line(self) -> str:
        return f"export {LIBPATH}={shlex.quote(str(self.libpath))}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "libpath": str(self.libpath),
            "line": self.line,
            "library": str(self.library),
            "workspace": self.workspace,
            "entries": [entry.to_dict() for entry in self.entries],
        }


def _place(selector: Selector, install: StockLibrary, gpu: Problem, workspace: int) -> Placement:
    if not gpu.agrees_with(selector.problem):
        raise InputError(f"it is for the GPU '{selector.problem.gpu_label}'")
    problem = completed(selector.problem | gpu, install)
    return place(selector, install.lookup(problem, workspace=workspace))


def _obstacle(placement: Placement, earlier: Mapping[str, Placement]) -> str | None:
    """Why a selector that is for this library still cannot go into it."""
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


def _entry(name: str, plan: Plan, check: bool) -> Entry:
    placement, gain = plan.placement, expected_gain(plan)
    problem, notes = placement.selector.problem, (*placement.notes, *plan.notes)
    if check and gain.is_no_better:
        reason = (
            f"its held-out score is no better than the stock picks' ({gain.held_out_efficiency:.3f}"
            f" against {gain.stock_efficiency:.3f}, on {gain.held_out_sizes} sizes)"
        )
        return Entry(name, problem, reason, gain=gain, notes=notes)
    if not (plan.tiers or plan.exact):
        reason = f"none of its kernels is sure to run within {option('workspace')}"
        return Entry(name, problem, reason, gain=gain, notes=notes)
    if plan.tiers and not gain.held_out_sizes:
        notes += ("no held-out size has a timing of the stock pick, so the network is unproven",)
    kernels = len(placement.logit_of.keys() & set(plan.order[: plan.most_kernels]))
    counts = len(plan.exact), kernels, len(plan.tiers)
    return Entry(name, problem, None, placement.shard, *counts, gain, notes)


def _install(library: PathLike | StockLibrary | None) -> StockLibrary:
    if library is None:
        return find_library().source
    return (library if isinstance(library, StockLibrary) else open_library(library)).source


def deploy_selectors(
    selectors: Sequence[tuple[str, Selector]],
    output: PathLike,
    install: StockLibrary,
    *,
    workspace: int,
    gpu: str | None = None,
    check: bool = True,
    force: bool = False,
    wishes: Mapping[int, Wishes] | None = None,
) -> Deployment:
    """`deploy`, for selectors that are loaded and named. `wishes` go by a selector's position."""
    replaces = replaceable_files(Path(output), install, force=force)
    device = parse_problem(None, gpu)
    entries: dict[int, Entry] = {}
    placed: dict[int, Placement] = {}
    refused = []
    for i, (name, selector) in enumerate(selectors):
        try:
            placement = _place(selector, install, device, workspace)
        except InputError as error:
            entries[i] = Entry(name, selector.problem, str(error))
            refused.append(f"{name}: {error}")
            continue
        last = placement
        if reason := _obstacle(placement, {selectors[j][0]: x for j, x in placed.items()}):
            entries[i] = Entry(name, selector.problem, reason)
        else:
            placed[i] = placement
    if len(refused) == len(selectors):
        raise InputError("\n".join(refused))
    lookup = next(iter(placed.values()), last).lookup

    plans: dict[int, Plan] = {}
    while plans.keys() != placed.keys():  # the selectors of one shard are planned together
        plans = plan_all(placed, wishes or {})
        entries |= {i: _entry(selectors[i][0], plan, check) for i, plan in plans.items()}
        placed = {i: placement for i, placement in placed.items() if entries[i].deployed}

    architecture = lookup.call.device.architecture
    deployment = Deployment(
        Path(os.path.abspath(output)),  # noqa: PTH100 (a link in it is the user's own name for it)
        install.folders[architecture],
        workspace,
        tuple(entries[i] for i in sorted(entries)),
    )
    write_deployment(
        Path(output),
        deployment.library,
        {shard.path.name: x for shard, x in patched_shards(list(plans.values())).items()},
        read={path.name for path in install.loaded if path.parent == deployment.library},
        replaces=replaces,
        details={key: deployment.to_dict()[key] for key in ("workspace", "entries")},
    )
    return deployment


def deploy(
    selectors: Selectors,
    output: PathLike,
    *,
    library: PathLike | None = None,
    workspace: int | str = LEAST_WORKSPACE,
    gpu: str | None = None,
    check: bool = True,
    force: bool = False,
) -> Deployment:
    """Write a copy of an installed library that picks with these selectors, and needs no rebuild.

    `selectors` are selectors, their folders, or folders of those. `library` is the install's
    folder, which is otherwise found as hipBLASLt finds it, and is never written to. `workspace` is
    the least that any caller gives; no added row launches a kernel that needs more. `gpu` says what
    the selectors do not. With `check`, a selector that is no better than stock on its held-out
    sizes is skipped. `force` allows an `output` that holds other files.

    A measured size gets its best kernel, a size near the measured ones the network's pick, and any
    other size the stock pick::

        benchmarks = ms.read_benchmarks("bench.log", library="/opt/rocm")
        deployment = ms.deploy(ms.train(benchmarks).selector, "tuned", library="/opt/rocm")
        print(deployment.line)
    """
    return deploy_selectors(
        load_all(selectors),
        output,
        _install(library),
        workspace=as_bytes(workspace),
        gpu=gpu,
        check=check,
        force=force,
    )
