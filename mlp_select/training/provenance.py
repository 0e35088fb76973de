"""What a new selector records of its data and of how it was made."""

import importlib.metadata
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlp_select import __version__
from mlp_select.data.benchmarks import Benchmarks
from mlp_select.data.packing import pack_timings, unpack_timings
from mlp_select.data.screening import exclude
from mlp_select.gemm.sizes import find_rows
from mlp_select.gemm.workspace import WORKSPACE_ENTRY
from mlp_select.inference.metadata import Metadata
from mlp_select.inference.provenance import Provenance, pack_sizes
from mlp_select.inference.selector import Selector
from mlp_select.space.space import GEMM, Space
from mlp_select.training.config import Config

_LIBRARIES = ("jax", "flax", "optax", "scikit-learn", "numpy")


def provenance_entries(benchmarks: Benchmarks, config: Config, init: Selector | None) -> Metadata:
    """Return the metadata of a fit, with the user's own entries from a fine-tuned selector."""
    entries: dict[str, object] = {"seed": config.seed, "simulated": benchmarks.simulated}
    entries |= {"fine_tuned": init is not None, "version.mlp-select": __version__}
    entries |= {f"version.{name}": importlib.metadata.version(name) for name in _LIBRARIES}
    if benchmarks.workspace is not None:
        entries[WORKSPACE_ENTRY] = benchmarks.workspace
    paths = {Path(file).absolute(): digest for file, digest in benchmarks.files.items()}
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    entries |= {f"sha256.{path.relative_to(root).as_posix()}": paths[path] for path in paths}
    inherited = {
        x: entry for x, entry in (init.metadata if init else {}).items() if x not in entries
    }
    return Metadata({**entries, **inherited})


def _with_earlier_timings(benchmarks: Benchmarks, init: Selector) -> Benchmarks:
    """Add the timings of `init`, except at sizes that were measured again."""
    earlier = unpack_timings(init.provenance.packed_timings, init.space)
    if earlier is None or earlier.benchmarks.kind != benchmarks.kind:
        return benchmarks
    only_then = earlier.benchmarks.take(find_rows(earlier.benchmarks.sizes, benchmarks.sizes) < 0)
    # Cards of earlier releases state the build only for the selector, and not for its timings.
    revision = only_then.device.revision or init.device.revision
    only_then = replace(only_then, problem=only_then.problem.on(revision=revision))
    return benchmarks.join(exclude(only_then, benchmarks.excluded))


def measurements_of(benchmarks: Benchmarks, init: Selector | None) -> Provenance:
    """Return the sizes and timings of this data, and those of the selector that is fine-tuned."""
    dimensions = len(benchmarks.space.dimensions)
    before = init.provenance if init else Provenance(dimensions=dimensions)
    measured = np.unique(np.concatenate([benchmarks.sizes, before.sizes]), axis=0)
    failed = np.unique(np.concatenate([benchmarks.failed_sizes, before.failed_sizes]), axis=0)
    return Provenance(
        packed_sizes=pack_sizes(measured),
        packed_failed_sizes=pack_sizes(failed[find_rows(failed, measured) < 0]),
        packed_timings=pack_timings(
            _with_earlier_timings(benchmarks, init) if init else benchmarks
        ),
        dimensions=dimensions,
    )


def with_held_out(
    provenance: Provenance, sizes: np.ndarray, efficiency: np.ndarray, space: Space = GEMM
) -> Provenance:
    """Record the efficiency that training reached at `sizes` while they were held out."""
    if (timings := unpack_timings(provenance.packed_timings, space)) is None:
        return provenance
    held_out = np.append(efficiency, np.float64("nan"))[find_rows(timings.benchmarks.sizes, sizes)]
    return replace(provenance, packed_timings=pack_timings(timings.benchmarks, held_out))
