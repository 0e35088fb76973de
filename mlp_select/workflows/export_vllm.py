"""Write a folder of tuned files for vLLM's fused experts kernel, keeping what it already holds."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mlp_select.data.readers import vllm
from mlp_select.data.readers.vllm import PREDICTIONS, TunedFile
from mlp_select.errors import InputError, option, quote, within
from mlp_select.exporters.vllm import Shape, TunedEntry, vllm_entries
from mlp_select.files.atomic import write_file
from mlp_select.files.text import PathLike
from mlp_select.inference.selector import Selector
from mlp_select.workloads.model_config import expert_shape

log = logging.getLogger(__name__)

Shapes = str | Iterable[str | Sequence[int]]

_SHAPE = re.compile(r"(?:E=)?([1-9]\d{0,8}) *(?:x|, *N=) *([1-9]\d{0,8})", re.IGNORECASE)


class Written(NamedTuple):
    """The files that an export is about, as they now stand in the folder."""

    entries: dict[str, int]  # How many token counts each file has.
    predicted: dict[str, list[int]]  # The counts whose settings are predictions, by file.


def _shapes(shapes: Shapes) -> list[Shape]:
    """Parse shapes such as `8x3584,64x1280` or `E=8,N=3584`, or pairs of numbers."""
    items = [shapes] if isinstance(shapes, str) else shapes
    text = " ".join("x".join(map(str, x)) if isinstance(x, tuple | list) else str(x) for x in items)
    if not _SHAPE.search(text) or _SHAPE.sub("", text).strip(" ,;"):
        raise InputError(
            f"{option('shapes')} takes experts x intermediate size, such as 8x3584,64x1280; "
            f"found {quote(text)}"
        )
    return [(int(experts), int(size)) for experts, size in _SHAPE.findall(text)]


def _model_shape(workload: PathLike | None, tp: int | None) -> list[Shape]:
    if workload is None:
        if tp is not None:
            raise InputError(f"{option('tp')} needs a model's config.json as {option('workload')}")
        return []
    if not isinstance(workload, str | Path):
        raise InputError(f"for vLLM, {option('workload')} is the path of a model's config.json")
    path = Path(workload, "config.json") if Path(workload).is_dir() else Path(workload)
    with within(path):
        return [expert_shape(path, 1 if tp is None else tp)]


def _read(path: Path) -> tuple[TunedFile, set[int]]:
    """Return an existing file, or an empty one, and the token counts that are predictions."""
    with within(path):
        tuned = vllm.read_tuned_file(path) if path.exists() else TunedFile({})
        return tuned, vllm.predicted_counts(path, tuned)


def _merged(
    old: TunedFile, was_predicted: set[int], entries: Sequence[TunedEntry], force: bool
) -> tuple[TunedFile, set[int]]:
    """Return a file with our entries added, and the token counts that are then predictions.

    The user's own entries stay, unless `force` lets a measured one replace them. vLLM takes the
    nearest count, so a prediction beside them would displace them too, and none is added.
    """
    theirs = {tokens: x for tokens, x in old.entries.items() if tokens not in was_predicted}
    measured = {x.tokens: x.settings for x in entries if x.is_measured}
    guessed = {x.tokens: x.settings for x in entries if not (x.is_measured or theirs)}
    known = theirs | measured if force else measured | theirs
    merged = old.entries | guessed | known
    return old._replace(entries=merged), merged.keys() - known.keys()


def _write_predictions(folder: Path, files: Iterable[tuple[str, TunedFile, set[int]]]) -> None:
    lines = (vllm.prediction_line(x, n, own.entries[n]) for x, own, ns in files for n in sorted(ns))
    if content := "".join(dict.fromkeys(lines)).encode():
        write_file(folder / PREDICTIONS, content, force=True)
    else:
        (folder / PREDICTIONS).unlink(missing_ok=True)


def _write(folder: Path, by_file: Mapping[str, Sequence[TunedEntry]], force: bool) -> Written:
    old = {name: _read(folder / name) for name in by_file}
    new = {name: _merged(*old[name], entries, force) for name, entries in by_file.items()}
    listed = filter(
        vllm.is_vllm_file, folder.glob("*.json") if (folder / PREDICTIONS).exists() else ()
    )
    others = {path.name: _read(path) for path in sorted(listed) if path.name not in by_file}
    final = [(name, *state) for name, state in (others | new).items()]
    # Whenever this is interrupted, every prediction in the folder must be listed as one.
    _write_predictions(folder, [*((name, *state) for name, state in old.items()), *final])
    for name, (tuned, _) in new.items():
        if tuned != old[name][0]:
            write_file(folder / name, tuned.encode(), force=True)
    _write_predictions(folder, final)
    entries = (entry for own in by_file.values() for entry in own if entry.is_measured)
    if kept := sum(new[str(x.file)][0].entries[x.tokens] != x.settings for x in entries):
        log.warning(
            "%d entries in the folder differ from the measured winners, and are kept; pass %s to "
            "replace them",
            kept,
            option("force", True),
        )
    return Written(
        {name: len(tuned.entries) for name, (tuned, _) in new.items()},
        {name: sorted(counts) for name, (_, counts) in new.items() if counts},
    )


def export_vllm(
    selectors: Sequence[tuple[str, Selector]],
    folder: Path,
    *,
    force: bool,
    shapes: Shapes | None = None,
    workload: PathLike | None = None,
    tp: int | None = None,
    device_names: Sequence[str] | None = None,
) -> Written:
    """Write a file for each measured shape, and for `shapes` and the model in `workload`."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: exists and is not a folder")
    wanted = [*(_shapes(shapes) if shapes is not None else ()), *_model_shape(workload, tp)]
    named = [device_names] if isinstance(device_names, str) else device_names or ()
    devices: list[str | None] = [*named] or [None]
    by_file: dict[str, list[TunedEntry]] = defaultdict(list)
    for name, selector in selectors:
        with within(name):
            for device in devices:
                for entry in vllm_entries(selector, wanted, device):
                    by_file[str(entry.file)].append(entry)
    for name, entries in by_file.items():  # Another GPU's selector must not dilute measurements.
        by_file[name] = [entry for entry in entries if entry.is_measured] or entries
    return _write(folder, by_file, force)
