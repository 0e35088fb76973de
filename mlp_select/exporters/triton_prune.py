"""A selector as the `early_config_prune` function of `triton.autotune`. Triton is not imported.

The way in which a kernel's arguments become a problem is the same for `autotune`.
"""

import logging
import numbers
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, Protocol, TypeVar

import numpy as np

from mlp_select.errors import InputError, first_few, option, quote
from mlp_select.model.pick import NONE
from mlp_select.model.selector import Selector, logit_positions, require_network
from mlp_select.problems.constraints import of_settings_alone, valid_table
from mlp_select.problems.kernel import Kernel, shape_of
from mlp_select.problems.kernel_list import KernelList
from mlp_select.problems.sizes import INT32_MAX
from mlp_select.problems.space import Dimension, Space, Value

DTYPES = "dtypes"  # The name of the dimension that holds the types of all tensor arguments.


def dtypes_of(arguments: Mapping[str, Any]) -> str:
    """Return the types of the arguments that have one, in the order of the arguments' names."""
    dtypes = (getattr(arguments[name], "dtype", None) for name in sorted(arguments))
    return "/".join(str(x).removeprefix("torch.") for x in dtypes if x is not None) or "none"


# A number past a dimension's limit is known by its remainder over this. That tells real sizes
# apart, and keeps their alignment.
_PERIOD = 2**20 * 3**2 * 5 * 7


class Folded(int):
    """A large number below 2^31, which stands for one from there up."""


def dimension_value(argument: object) -> Value:
    """Return an argument as a whole number from 0 up, or else as the text of a category.

    >>> [dimension_value(x) for x in (512, True, "causal", None, -1, 0.5, "7")]
    [512, True, 'causal', 'None', 'int -1', 'float 0.5', 'str 7']
    """
    value = getattr(argument, "value", argument)  # This unwraps a `tl.constexpr` or an enum.
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral) and int(value) >= 0:
        return int(value) if int(value) <= INT32_MAX else Folded(5 * _PERIOD + int(value) % _PERIOD)
    text = ascii(str(value))[1:-1]
    # Without its type in front, text that spells a number would be read back as one.
    return text if text[:1].isalpha() else f"{type(value).__name__} {text}".strip()


log = logging.getLogger(__name__)

_WORDS = {"true": 1.0, "false": 0.0, "none": None, "null": None, "nan": None, "": None}

# A dimension comes from the kernel argument of this name, is this number, or is computed.
ValueSource = str | int | Callable[[Mapping[str, Any]], object]

_DEFAULT_SOURCES: dict[str, ValueSource] = {"m": "M", "n": "N", "batch": 1, "k": "K"}


class _Config(Protocol):
    def all_kwargs(self) -> Mapping[str, object]: ...


ConfigT = TypeVar("ConfigT", bound=_Config)


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _value(value: object) -> float | str | None:
    """Return a value that is equal for a setting and for what a table or JSON makes of it."""
    text = re.sub(r"""[\s'"()\[\]]""", "", str(getattr(value, "value", value)).lower())
    if text in _WORDS:
        return _WORDS[text]
    try:
        return float(text)
    except ValueError:
        return text


def _settings_of(kernel: Kernel, keys: Collection[str]) -> dict[str, float | str | None]:
    """Return what the kernel's settings, or else its shape, say about these keys of a config."""
    named = {_key(key): _value(value) for key, value in kernel.settings.items()}
    settings = {}
    for key in keys:
        in_shape = [x for x, is_key in zip(kernel.shape, shape_of({key: 1}), strict=True) if is_key]
        if key in named:
            settings[key] = named[key]
        elif in_shape and in_shape[0] is not None:
            settings[key] = float(in_shape[0])
    return settings


def _owners(kernels: Sequence[Kernel], configs: Sequence[_Config]) -> list[int]:
    """Return for each config the kernel that agrees with it in the most settings, or `NONE`.

    This is looser than `match`, because a table often records only the settings that varied.
    """
    wanted = [{_key(key): _value(x) for key, x in each.all_kwargs().items()} for each in configs]
    keys = {"maxnreg"}.union(*wanted)  # `all_kwargs` leaves out a `maxnreg` of None.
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


def _look_up(source: ValueSource, arguments: Mapping[str, Any], remedy: str) -> Any:
    if not isinstance(source, str):
        return source(arguments) if callable(source) else source
    alike = [source] if source in arguments else [x for x in arguments if _key(x) == _key(source)]
    if len(alike) == 1:
        return arguments[alike[0]]
    if source == DTYPES:
        return dtypes_of(arguments)
    raise InputError(
        f"the kernel has no argument {quote(source)}; set {remedy} to one of "
        f"{first_few(arguments, 30)}"
    )


def _gemm_dimension(name: str, source: ValueSource, arguments: Mapping[str, Any]) -> int:
    value = _look_up(source, arguments, option(name))
    try:
        return max(operator.index(value), 1)  # Any config will do for an empty product.
    except TypeError:
        raise InputError(f"{option(name)} must give a whole number, found {quote(value)}") from None


def _named_dimension(
    dimension: Dimension, source: ValueSource, arguments: Mapping[str, Any]
) -> int | None:
    """Return the encoded value, or None for a category that the selector has never seen."""
    value = _look_up(source, arguments, f"{option('dims')}[{dimension.name!r}]")
    if not dimension.categories:
        own = dimension_value(value)
        return own if isinstance(own, Folded) else dimension.encode(own)
    for spelling in (value, dimension_value(value), str(value).removeprefix("torch.")):
        with suppress(InputError):
            return dimension.encode(spelling)
    log.warning("the selector knows no %s %s, so Triton times all configs", dimension.name, value)
    return None


def _sources(
    selector: Selector, gemm: Mapping[str, ValueSource], dims: Mapping[str, ValueSource]
) -> list[ValueSource]:
    """Return where each of the selector's dimensions comes from."""
    names = {name.casefold(): name for name in selector.space.names}
    stated = {name: x for name, x in gemm.items() if x != _DEFAULT_SOURCES[name]}
    stated |= {name.casefold(): x for name, x in dims.items()}
    if unknown := stated.keys() - names.keys():
        raise InputError(f"the selector has no dimension {quote(min(unknown))}: {selector.space}")
    defaults: Mapping[str, ValueSource] = _DEFAULT_SOURCES if selector.space.is_gemm else names
    return [stated.get(name, defaults[name]) for name in names]


def with_settings(configs: Iterable[ConfigT]) -> KernelList:
    """Return configs as kernels whose settings a constraint can be checked against."""
    values = ({x: getattr(y, "value", y) for x, y in own.all_kwargs().items()} for own in configs)
    return KernelList(Kernel(settings=settings) for settings in values)


def meets_constraints(
    constraints: Sequence[str], problem: Mapping[str, Any], kernels: KernelList
) -> np.ndarray:
    """Return whether each kernel meets the constraints at a problem, or raise if none does."""
    for name in (name for name, value in problem.items() if isinstance(value, Folded)):
        if of_settings_alone(constraints, Space((Dimension(name),))) != tuple(constraints):
            raise InputError(f"a constraint names {name}, and cannot be checked from 2^31 up")
    space = Space.of(list(problem), [tuple(problem.values())])
    rows = space.rows([problem])
    if not (valid := valid_table(constraints, space, kernels, rows)[0]).any():
        listed = first_few(quote(text, 200) for text in constraints)
        raise InputError(f"at {space.label(rows[0])}, no config meets the constraints {listed}")
    return valid


def valid_configs(
    constraints: Sequence[str], problem: Mapping[str, Any], configs: Sequence[ConfigT]
) -> list[ConfigT]:
    """Return the configs that meet the constraints at a problem, or raise if there is none."""
    if not constraints or not configs:
        return list(configs)
    return list(compress(configs, meets_constraints(constraints, problem, with_settings(configs))))


def triton_pruner(
    selector: Selector,
    *,
    keep: int = 3,
    m: ValueSource = "M",
    n: ValueSource = "N",
    k: ValueSource = "K",
    batch: ValueSource = 1,
    dims: Mapping[str, ValueSource] | None = None,
) -> Callable[..., list[Any]]:
    """Return a function for `triton.autotune(..., prune_configs_by={"early_config_prune": ...})`.

    For each new problem it leaves the configs of the `keep` best-scored kernels, best first, so
    that Triton times only those. A config belongs to the kernel whose settings have its values.
    Configs that belong to no kernel are dropped. Several belong to one kernel if they differ only
    in settings that it lacks, and then all of them are left.

    Args:
        selector: A selector of any space.
        keep: How many kernels to leave. Keep at least two, so that Triton can pass over a config
            that exceeds the GPU's resources.
        m: Where a GEMM's M comes from: the name of a kernel argument, a number, or a function of
            the mapping of all arguments. It must mean what it meant in the training data.
        n: The same for N.
        k: The same for K.
        batch: The same for the batch.
        dims: The same for named dimensions. One that is left out is the argument of its own name.

    Returns:
        The pruning function. For a category that the selector never saw, it leaves all configs
        that meet its constraints.

    Raises:
        InputError: `keep` is below 1, or `dims` names a dimension that the selector lacks.

    >>> import mlp_select as ms
    >>> kernels = tuple(ms.Kernel(f"BLOCK_M={16 << i}") for i in range(5))
    >>> untrained = ms.Selector(ms.MLPNet.create(blocks=[], kernels=5).weights(), kernels)
    >>> prune_configs_by = {"early_config_prune": ms.triton_pruner(untrained, keep=2, m="tokens")}
    """
    require_network(selector)
    if not isinstance(keep, int) or keep < 1:
        raise InputError(f"{option('keep')} must be a whole number from 1 up, found {quote(keep)}")
    sources = _sources(selector, {"m": m, "n": n, "batch": batch, "k": k}, dims or {})
    masked = set(selector.provenance.masked)
    owners_of: dict[str, list[int]] = {}  # Triton passes the same configs every time.

    def all_valid(configs: Sequence[ConfigT], size: Sequence[int | None]) -> list[ConfigT]:
        pairs = zip(selector.space.dimensions, size, strict=True)
        problem = {
            x.name: "unknown" if code is None else x.decode(code) if x.categories else code
            for x, code in pairs
        }
        return valid_configs(selector.constraints, problem, configs)

    def prune(
        configs: Sequence[ConfigT], named: Mapping[str, Any], /, **keywords: Any
    ) -> list[ConfigT]:
        arguments = {**named, **keywords}
        size: list[Any] = [
            _gemm_dimension(dimension.name, source, arguments)
            if selector.space.is_gemm
            else _named_dimension(dimension, source, arguments)
            for dimension, source in zip(selector.space.dimensions, sources, strict=True)
        ]
        if None in size:
            return all_valid(configs, size)
        description = repr([config.all_kwargs() for config in configs])
        if description not in owners_of:
            owners_of[description] = _owners(selector.solutions, configs)
        owners = owners_of[description]
        ranked = logit_positions(selector, selector.in_numpy.top_k(size, len(selector.table))[0])
        usable = {x for x in owners if x != NONE and selector.kernels[x] not in masked}
        best = [position for position in ranked.tolist() if position in usable][:keep]
        kept = [
            x for each in best for x, owner in zip(configs, owners, strict=True) if owner == each
        ]
        return all_valid(kept or configs, size)  # If no kernel can run it, Triton has to search.

    return prune
