"""`Kernel`, its settings and shape, and the one answer to whether two kernels are the same.

Settings, such as `BLOCK_M=64`, tell the kernels of one family apart. A kernel's shape says how it
divides a GEMM into tiles, and comes from the settings or the name.

Within one build of a library, two kernels are the same if their keys are. Between tables, builds
or selectors, `match` decides. A solution index has a meaning only within its build, so it never
decides by itself, and `without_indices` drops it when the build changes.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, ItemsView, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from mlp_select.problems.predicates import ANY_SIZE, Rule
from mlp_select.problems.problem_type import Device

Setting = bool | int | float | str | None

_WORDS: dict[str, Setting] = {"true": True, "false": False, "none": None}
_INTEGER = re.compile(r"(0|-?[1-9]\d{0,18})(?:[.,]0+)?", re.ASCII)
_FRACTION = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?", re.ASCII)
_PAIR = re.compile(r"(?<![\w:])([A-Za-z_]\w*)\s*(?:=|: )\s*(\([^()]*\)|\[[^\[\]]*\]|[^\s,;|#]+)")


@lru_cache(maxsize=4096)
def typed(text: str) -> Setting:
    """Return the value that the text of a setting spells.

    A table with a gap in a column saves 64 as 64.0, so both are the integer.

    >>> [typed(text) for text in ("64", "64.0", "0.5", "TRUE", "007", "row")]
    [64, 64, 0.5, True, '007', 'row']
    """
    if integer := _INTEGER.fullmatch(text):
        return int(integer[1])
    if _FRACTION.fullmatch(text) and not text.lstrip("-").isdigit() and math.isfinite(float(text)):
        return float(text)
    return _WORDS.get(text.lower(), text)


def plain_setting(value: object) -> Setting:
    """Return a value that JSON and YAML can hold. Any other object becomes its text."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (bool, int, str):
        return value  # type: ignore[return-value]
    return value if type(value) is float and math.isfinite(value) else str(value)


class Settings(Mapping[str, Setting]):
    """An immutable mapping of settings. Its order is by name, whatever order it was given in.

    >>> str(Settings({"num_warps": 4, "BLOCK_M": 64}))
    'BLOCK_M=64,num_warps=4'
    """

    def __init__(self, values: Mapping[str, object] | None = None) -> None:
        items = sorted((values or {}).items(), key=lambda item: str(item[0]).lower())
        self._values = {str(name): plain_setting(value) for name, value in items}

    def __getitem__(self, name: str) -> Setting:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def items(self) -> ItemsView[str, Setting]:
        return self._values.items()  # The inherited method takes three times as long.

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return repr(self._values)

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self._values.items())


def parse_settings(text: str) -> dict[str, Setting]:
    """Return the settings in a text that `str(Settings(...))` wrote."""
    pairs = (pair.partition("=") for pair in re.split(r",(?=[^,=]+=)", text))
    return {name: typed(value) for name, equals, value in pairs if equals}


def split_name(name: str) -> tuple[str, dict[str, Setting]]:
    """Return what is left of a kernel's name without the settings in it, and those settings.

    >>> split_name("gemm#splitK=4"), split_name("BLOCK_M: 64, num_warps: 4")
    (('gemm', {'splitK': 4}), ('', {'BLOCK_M': 64, 'num_warps': 4}))
    """
    if "=" not in name and ": " not in name:
        return name, {}
    pairs = _PAIR.findall(name)
    settings = {setting: typed(value) for setting, value in pairs}
    if len(settings) < len(pairs):  # A name that states a setting twice is only a name.
        return name, {}
    rest = re.sub(r"[\s,;|]*(#|$)", r"\1", _PAIR.sub("", name))
    return "#".join(filter(None, rest.split("#"))), settings


_LARGEST = 1 << 20  # A larger number in a name is an id, not a tile.

# What kernel libraries call each field, in lower case and without punctuation.
_SPELLINGS = {
    "tile_m": "macrotile0 blockm blocksizem tilem tilesizem bm ctam mperblock mblock",
    "tile_n": "macrotile1 blockn blocksizen tilen tilesizen bn ctan nperblock nblock",
    "depth": "depthu blockk blocksizek tilek tilesizek bk ctak kperblock kblock",
    "split": "globalsplitu gsu splitk splitkslices ksplit numksplit kbatch",
    "stream_k": "streamk",
    "warps": "numwarps warps",
    "stages": "numstages stages",
}
_FIELD_OF = {word: field for field, words in _SPELLINGS.items() for word in words.split()}
_NAMED_NUMBER = re.compile(
    "(?<![a-z])(" + "|".join("[-_ ]?".join(word) for word in _FIELD_OF) + r")[-_=: ]*(\d{1,7})"
)
_TENSILE_TILE = re.compile(r"_MT(\d{1,7})x(\d{1,7})x(\d{1,7})")
_TENSILE_SPLIT = re.compile(r"_GSU(\d{1,7})")
_TENSILE_STREAM_K = re.compile(r"_SK(\d)")
_TILE = re.compile(r"(?<!\d)(\d{2,3})x(\d{2,3})[x_](\d{1,3})(?!\d)")  # This is CUTLASS's way.


class KernelShape(NamedTuple):
    """How a kernel divides its work. A field that is None is unknown.

    >>> shape_in_name("Cijk_Ailk_Bljk_HHS_BH_MT128x64x32_GSU4")[:4]
    (128, 64, 32, 4)
    >>> shape_in_name("BLOCK_M=64,BLOCK_N=32,num_warps=4").tile_n
    32
    """

    tile_m: int | None = None
    tile_n: int | None = None
    depth: int | None = None  # One step of the main loop covers this much of K.
    split: int | None = None  # This many workgroups share the K of one tile.
    stream_k: int | None = None  # It is not 0 if the work is spread evenly, whatever the tiles.
    warps: int | None = None
    stages: int | None = None


UNKNOWN_SHAPE = KernelShape()


@lru_cache(maxsize=1024)
def _field_of(name: str) -> str | None:
    return _FIELD_OF.get(re.sub(r"[\W_]", "", name.lower()))


def is_shape_parameter(name: str) -> bool:
    """Return whether kernel libraries use this name for a field of `KernelShape`."""
    return _field_of(name) is not None


def shape_of(parameters: Mapping[str, object], known: KernelShape = UNKNOWN_SHAPE) -> KernelShape:
    """Return the shape that named parameters state, such as those of a Triton config.

    Other names and values are ignored, and `known` fills in what the parameters leave out.
    """
    fields = {}
    for name, value in parameters.items():
        field = _field_of(name)
        least = 0 if field == "stream_k" else 1
        if field and isinstance(value, int) and least <= value <= _LARGEST:
            fields[field] = int(value)
    return known._replace(**fields) if fields else known


def shape_in_name(name: str) -> KernelShape:
    """Return the shape that a name states in the style of Tensile, Triton or CUTLASS."""
    if tile := _TENSILE_TILE.search(name):
        found = {"gsu": _TENSILE_SPLIT.search(name), "streamk": _TENSILE_STREAM_K.search(name)}
        numbers = {word: int(match[1]) for word, match in found.items() if match}
    else:
        tile = _TILE.search(name)
        numbers = {word: int(number) for word, number in _NAMED_NUMBER.findall(name.lower())}
    in_tile = dict(zip(("bm", "bn", "bk"), map(int, tile.groups()), strict=True)) if tile else {}
    return shape_of(in_tile | numbers)


_SUFFIXES = re.compile(r"(?:#(?:[0-9a-f]+|[^#=]+=[^#]*))+$")
_NO_SETTINGS = Settings()


@dataclass(frozen=True)
class Source:
    """What the file that held a kernel's parameters says about them. An empty field is unknown."""

    version: str = ""  # This is the version of Tensile that wrote the file.
    schedule: str = ""
    device: Device = field(default_factory=Device)


class KernelKey(NamedTuple):
    """What tells a kernel from the others of its build."""

    name: str  # The name without the settings in it. It is empty if there is nothing else.
    settings: str  # The settings as text, with their names in lower case.
    solution_index: int | None


@dataclass(frozen=True)
class Kernel:
    """One of the kernels that a selector chooses among. Tensile calls it a solution.

    Args:
        name: The name that `select` returns. With `settings`, it may be left out.
        identity: A digest of Tensile's parameters, if they were ever known.
        rule: The sizes that the kernel accepts.
        parameters: Tensile's parameters, which a logic file needs.
        source: What the file that held those parameters said about them.
        shape: How the kernel divides a GEMM. By default the settings or the name tell it.
        index: Its solution index, in the build that `Device.revision` names.
        launch: The settings that a caller passes beside the index, such as "splitK=4". A library
            cannot pass these, so such a kernel cannot be deployed.
        settings: Settings as a mapping. The attribute `settings` holds these, those of `launch`,
            and those that the name spells out, all typed.

    >>> Kernel("gemm_MT128x64x32_GSU2", index=4321).shape.split
    2
    >>> kernel = Kernel(settings={"num_warps": 4, "BLOCK_M": 64})
    >>> kernel.name, kernel.key == Kernel("num_warps=4,BLOCK_M=64").key
    ('BLOCK_M=64,num_warps=4', True)
    """

    name: str = ""
    _: KW_ONLY
    identity: str = ""
    rule: Rule = ANY_SIZE
    parameters: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    source: Source = field(default=Source(), repr=False)
    shape: KernelShape = field(default=UNKNOWN_SHAPE, repr=False)
    index: int | None = None
    launch: str = ""
    settings: Mapping[str, Any] = field(default=_NO_SETTINGS, repr=False)
    # `identity` leaves this part of the parameters out, but kernels that differ in it are unequal.
    problem_type: Mapping[str, Any] | None = field(init=False, hash=False, repr=False)

    def __post_init__(self) -> None:
        stated = self.settings
        merged = {**split_name(self.name)[1], **stated, **split_name(self.launch)[1]}
        is_shaped = self.shape != UNKNOWN_SHAPE
        vars(self).update(
            name=self.name or str(Settings(stated)),
            shape=self.shape if is_shaped else shape_of(merged, shape_in_name(self.name)),
            settings=Settings(merged) if merged else _NO_SETTINGS,
            problem_type=(self.parameters or {}).get("ProblemType"),
        )

    @cached_property
    def key(self) -> KernelKey:
        """A hashable value that is equal for the same kernel within one build."""
        config = self.config
        name = self.name.removesuffix(f"#{config}") if self.settings else self.name
        name = "" if self.settings and name == config else split_name(name)[0]
        if self.index is not None:  # The index tells namesakes apart, so no suffix has to.
            name = _without_suffixes(name)
        settings = ",".join(f"{x.lower()}={value}" for x, value in self.settings.items())
        return KernelKey(name, settings, self.index)

    @property
    def config(self) -> str:
        """The settings other than those of `launch`, as text."""
        if not (at_launch := split_name(self.launch)[1]):
            return str(self.settings)
        return str(Settings({x: y for x, y in self.settings.items() if x not in at_launch}))

    @property
    def known_settings(self) -> dict[str, Any]:
        """The settings, or for a kernel that has none, what its name tells of its shape."""
        if self.settings:
            return dict(self.settings.items())
        return {name: x for name, x in self.shape._asdict().items() if x is not None}

    @property
    def unnamed_settings(self) -> Settings:
        """The settings that the name does not spell out, such as those of a table's columns."""
        if not self.settings or self.config in self.name:
            return _NO_SETTINGS
        named = split_name(self.name)[1] | split_name(self.launch)[1]
        return Settings({x: y for x, y in self.settings.items() if x not in named})

    @property
    def plain_name(self) -> str:
        """The name without the suffixes that tell namesakes and launches apart."""
        return _without_suffixes(self.name)

    @property
    def is_known_by_index_only(self) -> bool:
        """Whether the kernel came with a solution index and no name."""
        return self.index is not None and self.name.startswith(index_name(self.index))


def _without_suffixes(name: str) -> str:
    return _SUFFIXES.sub("", name) if "#" in name else name


def index_name(index: int, build: str = "") -> str:
    """Return the name for a kernel of which only the solution index is known."""
    return f"solution {index} of build {build}" if build else f"solution {index}"


def launched(name: str, launch: str) -> str:
    """Return the name of a kernel with the settings that a caller passed to launch it."""
    return f"{name}#{launch}" if launch else name


def with_distinct_names(kernels: Sequence[Kernel]) -> tuple[Kernel, ...]:
    """Add a suffix to each name that several kernels share.

    The suffix is the start of the kernel's identity, or else its settings and its index.
    """
    namesakes = defaultdict(list)
    for kernel in kernels:
        namesakes[kernel.name].append(kernel)
    indexed = {name for name, x in namesakes.items() if len({y.index for y in x}) > 1}

    def renamed(kernel: Kernel) -> Kernel:
        if len(namesakes[kernel.name]) == 1:
            return kernel
        index = str(kernel.index) if kernel.name in indexed and kernel.index is not None else ""
        by_settings = [str(kernel.unnamed_settings), index]
        suffixes = [kernel.identity[:8]] if kernel.identity else by_settings
        return replace(kernel, name="#".join([kernel.name, *filter(None, suffixes)]))

    return tuple(map(renamed, kernels))


def without_indices(kernels: Sequence[Kernel], build: str = "") -> tuple[Kernel, ...]:
    """Return the kernels of `build` for use beside another build, where their indices are wrong.

    A kernel that is named after its index gets the build into its name, so that it cannot be taken
    for the kernel that has this index in the other build.
    """

    def detached(kernel: Kernel) -> Kernel:
        name = kernel.name
        if kernel.index is not None and kernel.plain_name == index_name(kernel.index):
            name = name.replace(kernel.plain_name, index_name(kernel.index, build or "unknown"), 1)
        return replace(kernel, name=name, index=None)

    return tuple(map(detached, with_distinct_names(kernels)))


def _sole_positions(
    kernels: Sequence[Kernel], describe: Callable[[Kernel], Hashable]
) -> dict[Hashable, int]:
    """Return the position of each kernel whose description no other kernel has."""
    descriptions = list(map(describe, kernels))
    uses = Counter(descriptions)
    return {x: i for i, x in enumerate(descriptions) if x and uses[x] == 1}


def match(
    wanted: Sequence[Kernel], among: Sequence[Kernel], *, renamed: bool = False
) -> np.ndarray:
    """Return for each wanted kernel the position of the same kernel in `among`, or -1.

    Tensile's parameters decide where both sides have them. Otherwise the name and the settings do,
    and among namesakes the index. A kernel that has no name but its settings is found by those.
    With `renamed`, so is a kernel whose name has changed, which is good enough for a prior.
    """
    by_identity = {kernel.identity: i for i, kernel in enumerate(among) if kernel.identity}
    by_key = {kernel.key: i for i, kernel in enumerate(among)}
    by_key_without_index = _sole_positions(among, lambda x: x.key[:2])
    by_name = {kernel.name: i for i, kernel in enumerate(among)}
    by_plain_name = _sole_positions(among, lambda x: x.plain_name)
    by_settings = _sole_positions(among, lambda x: "" if x.launch else x.key.settings)
    sole_settings = _sole_positions(wanted, lambda x: "" if x.launch else x.key.settings)

    def namesake_of(kernel: Kernel) -> int:
        key = kernel.key
        if (found := by_key.get(key, by_key_without_index.get(key[:2]))) is not None:
            return found
        found = by_name.get(kernel.name)
        if found is not None and not _disagree(kernel, among[found]):
            return found
        found = by_plain_name.get(kernel.name)  # A card of format 1 records no launch.
        if found is not None and kernel.index is None and among[found].launch:
            return found
        found = by_settings.get(key.settings) if key.settings in sole_settings else None
        if found is not None and (renamed or not (key.name and among[found].key.name)):
            return found
        return -1

    def position(kernel: Kernel) -> int:
        namesake = namesake_of(kernel)
        other = among[namesake].identity if namesake >= 0 else ""
        if kernel.identity and other != kernel.identity:
            return by_identity.get(kernel.identity, -1 if other else namesake)
        return namesake

    return np.array([position(kernel) for kernel in wanted], dtype=np.int64)


def _disagree(first: Kernel, second: Kernel) -> bool:
    """Return whether two kernels give one setting different values."""
    return any(second.settings.get(x, value) != value for x, value in first.settings.items())
