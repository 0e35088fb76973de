"""`Problem`, which is a problem type on a `Device`, and how a user's words choose among problems.

Only kernels that share both the problem type and the device compete.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from mlp_select.errors import InputError, option
from mlp_select.problems import epilogue as epilogues
from mlp_select.problems.elements import element_type, is_known, labels_in

_GIT_HASH = re.compile(r"([0-9a-f]{6,40})(?:-dirty)?")  # Anything shorter may be a build's number.


def is_same_revision(first: str, second: str) -> bool:
    """Return whether two revisions name one build. Git shortens a hash to different lengths.

    >>> is_same_revision("1a2b3c4", "1A2B3C4D"), is_same_revision("7.1", "7.1.1")
    (True, False)
    """
    one, other = (_GIT_HASH.fullmatch(x.lower()) for x in (first, second))
    if one and other:
        return one[1].startswith(other[1]) or other[1].startswith(one[1])
    return first.lower() == second.lower()


def revisions_agree(first: str, second: str) -> bool:
    """Return whether two revisions can name one build. An empty one is unknown."""
    return not (first and second) or is_same_revision(first, second)


@dataclass(frozen=True)
class Device:
    """The GPU that kernels were timed on, or that a selector is for. An empty field is unknown.

    Args:
        architecture: The instruction set, such as "gfx942".
        model: The product, such as "MI300X".
        cu_count: The number of compute units.
        names: The `DeviceNames` of a logic file, such as "Device 75a0".
        revision: The build of the kernel library. A solution index holds only within one build.

    >>> Device("gfx942", cu_count=304).label
    'gfx942 304cu'
    """

    architecture: str = ""
    model: str = ""
    cu_count: int | None = None
    names: tuple[str, ...] = ()
    revision: str = ""

    @property
    def label(self) -> str:
        """The GPU in words, as `--gpu` takes them."""
        cu_count = f"{self.cu_count}cu" if self.cu_count else ""
        return " ".join(filter(None, (self.architecture, self.model, cu_count))) or "unknown"

    def __or__(self, other: "Device") -> "Device":
        """Return this device, with what it leaves unknown taken from `other`."""
        return Device(
            self.architecture or other.architecture,
            self.model or other.model,
            self.cu_count or other.cu_count,
            self.names or other.names,
            self.revision or other.revision,
        )


T = TypeVar("T")

# These are tried in turn, each finer than the last. gfx1250-strict is an architecture of its own.
_SEPARATORS = (r"[\s,]+", r"[\s,_]+", r"(?:[\s,_+=>]|-(?!strict))+")
_TARGET_FEATURES = re.compile(r"(?<=\w)(:(sramecc|xnack)[-+])+")


def plain_architecture(text: str) -> str:
    """Remove the target features, so that `gfx942:sramecc+:xnack-` becomes `gfx942`."""
    return _TARGET_FEATURES.sub("", text)


def _words(text: str, separators: str) -> set[str]:
    spelled = " ".join(element_type(word).label or word for word in text.lower().split())
    return set(re.split(separators, plain_architecture(spelled)))


def named(
    wanted: str | None, labels: Mapping[T, str], aliases: Mapping[T, Collection[str]]
) -> set[T]:
    """Return the items that `wanted` names in full, by whole fields, or else by words of those.

    A label goes before an alias that fits equally well.
    """
    if wanted is None:
        return set(labels)
    wanted = wanted.strip().lower()
    own = [(item, text.lower()) for item, text in labels.items()]
    other = [(item, text.lower()) for item in labels for text in aliases.get(item, ())]
    if found := {item for item, text in own if text == wanted}:
        return found
    for separators in _SEPARATORS:
        words = _words(wanted, separators)
        for names in (own, other):
            if found := {item for item, text in names if words <= _words(text, separators)}:
                return found
    return set()


_TYPE_FIELDS = ("transposes", "types", "family", "epilogue", "unit", "build")
MOST_LISTED = 10  # A message lists this many problem types. A shipped library has hundreds.
_KEY_WORDS = 80  # A key's readable part is cut to this length, to fit in a file name.


@dataclass(frozen=True)
class Problem:
    """A problem type on a device. Only kernels of one problem type and device compete.

    Each file format tells some of these fields. An empty field is unknown.

    Args:
        transposes: NN, NT, TN or TT.
        types: The element type, such as "bf16", or "fp16*fp8>fp32" if A, B and the output differ.
        family: The start of Tensile's kernel names, or the name of PyTorch's operator.
        epilogue: The steps that are fused after the product, joined by "+", or "plain".
        unit: "per-device" or "per-CU". Speeds in the two units cannot be compared.
        build: The library's build, if the kernels are known only by their index in it.
        device: The GPU.
        built: Whether this comes from a Tensile `ProblemType`. The epilogue is then what the
            kernels offer, not what a call asks for.
        coarse: Whether this comes from a card of format 1, which told fewer types apart.

    >>> logged, tuned = Problem("TN", "bf16", epilogue="plain"), Problem("TN", "bf16")
    >>> logged.is_compatible(tuned), logged.is_compatible(Problem("NN"))
    (True, False)
    """

    transposes: str = ""
    types: str = ""
    family: str = ""
    epilogue: str = ""
    unit: str = ""
    build: str = ""
    device: Device = field(default_factory=Device)
    built: bool = False
    coarse: bool = False

    @property
    def fields(self) -> tuple[str, ...]:
        """All that tells problems apart. Device names do not: files list them unreliably."""
        device = self.device.architecture, self.device.model, str(self.device.cu_count or "")
        return (*(getattr(self, x) for x in _TYPE_FIELDS), *device)

    @property
    def type_label(self) -> str:
        """The problem type in words, as `--problem-type` takes them."""
        unit = self.unit if self.unit == "per-CU" else ""
        is_implied = self.epilogue == epilogues.PLAIN and (self.built or self.family)
        epilogue = "" if is_implied else self.epilogue
        parts = (self.transposes, self.types, self.family, epilogue, unit, self.build)
        return " ".join(filter(None, parts)) or "unknown"

    @property
    def gpu_label(self) -> str:
        return self.device.label

    @property
    def key(self) -> str:
        """A name for this problem that is safe as a file name, and the same in every release.

        >>> Problem("TN", "fp16*fp8>fp16", device=Device("gfx942")).key
        'gfx942_TN_fp16-fp8-fp16_5de4d913'
        """
        if self.built and self.family:  # The kernels' names are no part of a built type.
            return replace(self, family="").key
        labels = (x for x in (self.gpu_label, self.type_label) if x != "unknown")
        words = re.sub(r"\W+", "-", "_".join(labels).replace(" ", "_"), flags=re.ASCII)
        known = {i: text.lower() for i, text in enumerate(self.fields) if text}
        if self.built:
            known[-1] = "built"
        digest = hashlib.sha256(json.dumps(known).encode()).hexdigest()[:8]
        return f"{words[:_KEY_WORDS].strip('-_') or 'unknown'}_{digest}"

    def __str__(self) -> str:
        return f"problem type '{self.type_label}' on GPU '{self.gpu_label}'"

    def __lt__(self, other: "Problem") -> bool:
        return (self.fields, self.built, self.device.revision) < (
            other.fields,
            other.built,
            other.device.revision,
        )

    def agrees_with(self, other: "Problem") -> bool:
        """Return whether no field that both know differs, so that their timings may be pooled.

        Kernels that are built with an epilogue also run calls with less of it.
        """
        own = self
        if self.built and other.built:
            own = replace(self, family="")
        elif self.built or other.built:
            kernels, calls = (self, other) if self.built else (other, self)
            if not epilogues.serves(kernels.epilogue, calls.epilogue):
                return False
            own = replace(self, epilogue="")
        pairs = zip(own.fields, other.fields, strict=True)
        return all(a.lower() == b.lower() for a, b in pairs if a and b)

    def is_compatible(self, other: "Problem") -> bool:
        """Return whether a selector for one problem can be scored on, or used for, the other.

        A build can rename a family of kernels, and a kernel runs on any number of compute units.
        """
        own = self._refined_by(other) if self.coarse else self
        other = other._refined_by(self) if other.coarse else other
        return replace(own, family="").on(cu_count=None).agrees_with(other)

    def _refined_by(self, other: "Problem") -> "Problem":
        """Return this coarse problem, with each field of `other` that it is a coarse form of."""
        refined, a = self, labels_in(self.types)[0]
        is_one_type = ">" not in self.types and a == labels_in(other.types)[0]
        if is_one_type or not is_known(a) or a == "xf32":
            refined = replace(refined, types=other.types)
        if epilogues.coarsened(self.epilogue) == epilogues.coarsened(other.epilogue):
            refined = replace(refined, epilogue=other.epilogue)
        architecture = self.device.architecture.partition(":")[0]
        if architecture and architecture in other.gpu_label:
            refined = refined.on(architecture=other.device.architecture)
        return refined

    def on(self, **changes: object) -> "Problem":
        """Return the same problem, with these fields of its device changed."""
        return replace(self, device=replace(self.device, **changes))  # type: ignore[arg-type]

    def __or__(self, other: "Problem") -> "Problem":
        """Return this problem, with what it leaves unknown taken from `other`."""
        known = {name: getattr(self, name) or getattr(other, name) for name in _TYPE_FIELDS}
        built = self.built if self.epilogue else other.built
        return Problem(**known, device=self.device | other.device, built=built, coarse=self.coarse)


def _aliases(problem: Problem, members: Iterable[Problem]) -> set[str]:
    """Return the other labels of a problem: those of its members, with and without epilogue."""
    parts = {problem, *members}
    labels = {f"{(part | problem).type_label} {part.epilogue}" for part in parts}
    return labels | {replace(part, epilogue="").type_label for part in parts}


def choose(
    problems: Iterable[Problem],
    problem_type: str | None,
    gpu: str | None,
    members: Mapping[Problem, Iterable[Problem]] | None = None,
) -> list[Problem]:
    """Return the problems that `problem_type` and `gpu` name. Naming none is an error.

    A problem also answers to the labels of the `members` that were pooled into it.
    """
    problems = sorted(set(problems))
    aliases = {x: _aliases(x, (members or {}).get(x, ())) for x in problems}
    on_gpu = named(gpu, {x: x.gpu_label for x in problems}, {})
    chosen = sorted(named(problem_type, {x: x.type_label for x in on_gpu}, aliases))
    if not chosen:
        rest = len(problems) - MOST_LISTED
        more = f"\n  and {rest} more; `mlp-select inspect` lists them" if rest > 0 else ""
        raise InputError(
            "no data has that problem type and GPU. There is:\n"
            f"{listing(problems[:MOST_LISTED])}{more}"
        )
    return chosen


def listing(problems: Iterable[Problem]) -> str:
    """Return the arguments that choose each problem, one problem to a line."""
    return "\n".join(
        f"  {option('problem_type', x.type_label)} {option('gpu', x.gpu_label)}" for x in problems
    )
