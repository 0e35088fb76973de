"""A selector as the `early_config_prune` function of `triton.autotune`. Triton is not imported."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.gemm.kernels import Kernel
from mlp_select.gemm.shape import shape_of
from mlp_select.inference import numpy_pick
from mlp_select.inference.pick_rule import NONE
from mlp_select.inference.selector import Selector, logit_positions

_PAIR = re.compile(r"(\w+)\s*[=:] ?(\([^()]*\)|\[[^\[\]]*\]|[^\s,;|]*)")
_WORDS = {"true": 1.0, "false": 0.0, "none": None, "null": None, "nan": None, "": None}

Settings = dict[str, float | str | None]
Dimension = str | int | Callable[[Mapping[str, Any]], int]


class _Config(Protocol):
    def all_kwargs(self) -> Mapping[str, object]: ...


Config = TypeVar("Config", bound=_Config)


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _value(value: object) -> float | str | None:
    """The same for a setting and for whatever a table or a JSON file makes of it."""
    text = re.sub(r"""[\s'"()\[\]]""", "", str(getattr(value, "value", value)).lower())
    if text in _WORDS:
        return _WORDS[text]
    try:
        return float(text)
    except ValueError:
        return text


def _settings_of(kernel: Kernel, keys: Collection[str]) -> Settings:
    """What the kernel's name, or else its shape, says about these keys of a config."""
    pairs = _PAIR.findall(f"{kernel.plain_name},{kernel.config}")
    named = {_key(key): _value(value) for key, value in pairs}
    settings = {}
    for key in keys:
        in_shape = [x for x, is_key in zip(kernel.shape, shape_of({key: 1}), strict=True) if is_key]
        if key in named:
            settings[key] = named[key]
        elif in_shape and in_shape[0] is not None:
            settings[key] = float(in_shape[0])
    return settings


def _owners(kernels: Sequence[Kernel], configs: Sequence[_Config]) -> list[int]:
    """For each config the kernel that agrees with it in the most settings, or `NONE`."""
    wanted = [{_key(key): _value(x) for key, x in each.all_kwargs().items()} for each in configs]
    keys = {"maxnreg"}.union(*wanted)  # `all_kwargs` leaves out a `maxnreg` of None
    described = [_settings_of(kernel, keys) for kernel in kernels]
    owners = []
    for settings in wanted:
        agreeing = defaultdict(list)
        for position, known in enumerate(described):
            if any(known.values()) and all(settings.get(x) == known[x] for x in known):
                agreeing[len(known)].append(position)
        best = agreeing[max(agreeing)] if agreeing else [NONE]
        if len(best) > 1:
            names = first_few((quote(kernels[i].name, 200) for i in best), 2)
            raise InputError(f"no setting of the configs tells these kernels apart: {names}")
        owners.append(best[0])
    if set(owners) <= {NONE}:
        raise InputError(
            f"none of the {len(configs)} configs is a kernel of the selector, whose first is "
            f"{quote(kernels[0].name, 200)}"
        )
    # A config that adds a setting to another is a kernel of its own, which training left out.
    fewest: dict[int, int] = {}
    for owner, settings in zip(owners, wanted, strict=True):
        fewest[owner] = min(len(settings), fewest.get(owner, len(settings)))
    return [x if len(own) == fewest[x] else NONE for x, own in zip(owners, wanted, strict=True)]


def _dimension(name: str, source: Dimension, arguments: Mapping[str, Any]) -> int:
    if isinstance(source, str) and source not in arguments:
        raise InputError(
            f"the kernel has no argument {quote(source)}; set {option(name)} to one of "
            f"{first_few(arguments, 30)}"
        )
    if isinstance(source, str):
        value = arguments[source]
    else:
        value = source(arguments) if callable(source) else source
    try:
        return max(operator.index(value), 1)  # any config will do for an empty product
    except TypeError:
        raise InputError(f"{option(name)} must give a whole number, found {quote(value)}") from None


def triton_pruner(
    selector: Selector,
    *,
    keep: int = 3,
    m: Dimension = "M",
    n: Dimension = "N",
    k: Dimension = "K",
    batch: Dimension = 1,
) -> Callable[..., list[Any]]:
    """A function for `triton.autotune(..., prune_configs_by={"early_config_prune": ...})`.

    For each new size it leaves the configs of the `keep` best-scored kernels, best first, so that
    Triton times those and not all. Keep at least two: Triton can only pass over a config that
    exceeds the GPU's resources if there is another.

    Each of `m`, `n`, `k` and `batch` is the name of a kernel argument, a number, or a function of
    the mapping of all arguments. They must mean what they meant in the training data.

    A config belongs to the kernel whose name has its values, such as `BLOCK_M=64,num_warps=4`.
    Configs that belong to none are dropped. Several belong to one kernel if they differ only in
    settings that its name lacks; then all of them are left.

    >>> import mlp_select as ms
    >>> kernels = tuple(ms.Kernel(f"BLOCK_M={16 << i}") for i in range(5))
    >>> untrained = ms.Selector(ms.MLPNet.create(blocks=[], kernels=5).weights(), kernels)
    >>> prune_configs_by = {"early_config_prune": ms.triton_pruner(untrained, keep=2, m="tokens")}
    """
    if not isinstance(keep, int) or keep < 1:
        raise InputError(f"{option('keep')} must be a whole number from 1 up, found {quote(keep)}")
    sources = {"m": m, "n": n, "batch": batch, "k": k}
    masked = set(selector.provenance.masked)
    owners_of: dict[str, list[int]] = {}  # Triton passes the same configs for every size

    def prune(
        configs: Sequence[Config], named: Mapping[str, Any], /, **keywords: Any
    ) -> list[Config]:
        arguments = {**named, **keywords}
        size = [_dimension(name, source, arguments) for name, source in sources.items()]
        description = repr([config.all_kwargs() for config in configs])
        if description not in owners_of:
            owners_of[description] = _owners(selector.solutions, configs)
        owners = owners_of[description]
        ranked = logit_positions(selector, numpy_pick.top_k(selector, size, len(selector.table))[0])
        usable = {x for x in owners if x != NONE and selector.kernels[x] not in masked}
        best = [position for position in ranked.tolist() if position in usable][:keep]
        kept = [
            x for each in best for x, owner in zip(configs, owners, strict=True) if owner == each
        ]
        return kept or list(configs)  # where no kernel can run the size, Triton has to search

    return prune
