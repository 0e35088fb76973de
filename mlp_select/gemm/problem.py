"""The problem type and GPU within which kernels compete."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from mlp_select.errors import InputError, option
from mlp_select.gemm.device import Device

_TYPE_FIELDS = ("transposes", "types", "family", "epilogue", "unit", "build")
_KEY_WORDS = 80  # characters of a key that are for people; file names end at 255 bytes


@dataclass(frozen=True)
class Problem:
    """A problem type on a device: what kernels compete within.

    Each format tells some of this. An empty field is unknown.

    >>> logged, tuned = Problem("TN", "bf16", epilogue="plain"), Problem("TN", "bf16")
    >>> logged.is_compatible(tuned), logged.is_compatible(Problem("NN"))
    (True, False)
    """

    transposes: str = ""  # NN, NT, TN or TT
    types: str = ""  # "bf16", or "fp16*fp8>fp32" if A, B and the output differ
    family: str = ""  # the start of Tensile's kernel names, or PyTorch's operator
    epilogue: str = ""  # the fused features, joined by "+", or "plain"
    unit: str = ""  # "per-device" or "per-CU": speeds in the two do not compare
    build: str = ""  # the library build, where kernels are known only by their index in it
    device: Device = field(default_factory=Device)

    @property
    def gpu(self) -> str:
        return self.device.architecture

    @property
    def model(self) -> str:
        return self.device.model

    @property
    def cu_count(self) -> str:
        return str(self.device.cu_count or "")

    @property
    def fields(self) -> tuple[str, ...]:
        """All that tells problems apart. Device names do not: files list them unreliably."""
        return (*(getattr(self, x) for x in _TYPE_FIELDS), self.gpu, self.model, self.cu_count)

    @property
    def type_label(self) -> str:
        unit = self.unit if self.unit == "per-CU" else ""
        parts = (self.transposes, self.types, self.family, self.epilogue, unit, self.build)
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
        labels = (x for x in (self.gpu_label, self.type_label) if x != "unknown")
        words = re.sub(r"\W+", "-", "_".join(labels).replace(" ", "_"), flags=re.ASCII)
        known = {i: text.lower() for i, text in enumerate(self.fields) if text}
        digest = hashlib.sha256(json.dumps(known).encode()).hexdigest()[:8]
        return f"{words[:_KEY_WORDS].strip('-_') or 'unknown'}_{digest}"

    def __str__(self) -> str:
        return f"problem type '{self.type_label}' on GPU '{self.gpu_label}'"

    def __lt__(self, other: "Problem") -> bool:
        return self.fields < other.fields

    def agrees_with(self, other: "Problem") -> bool:
        """Whether nothing that both know differs, so that their timings may be pooled."""
        pairs = zip(self.fields, other.fields, strict=True)
        return all(a.lower() == b.lower() for a, b in pairs if a and b)

    def is_compatible(self, other: "Problem") -> bool:
        """Whether a selector for one can be scored on, tuned with or put in place of the other.

        A build can rename a family of kernels, and a kernel runs on any number of compute units.
        """
        return replace(self, family="").on(cu_count=None).agrees_with(other)

    def on(self, **changes: object) -> "Problem":
        """The same problem, with these fields of its device changed."""
        return replace(self, device=replace(self.device, **changes))  # type: ignore[arg-type]

    def __or__(self, other: "Problem") -> "Problem":
        """This problem, with what it leaves unknown taken from `other`."""
        known = {name: getattr(self, name) or getattr(other, name) for name in _TYPE_FIELDS}
        return Problem(**known, device=self.device | other.device)


def type_label(a: str, b: str, out: str) -> str:
    """`Problem.types` for these element types; unknown if one of them is."""
    if not (a and b and out):
        return ""
    inputs = a if a == b else f"{a}*{b}"
    return inputs if inputs == out else f"{inputs}>{out}"


def _named(wanted: str | None, labels: set[str]) -> set[str]:
    """The labels that `wanted` names: in full, by a whole field, or else by words of them."""
    if wanted is None:
        return labels
    wanted = wanted.strip().lower()
    if found := {label for label in labels if label.lower() == wanted}:
        return found
    for separators in (r"[\s,]+", r"[\s,_]+"):
        words = set(re.split(separators, wanted))
        if found := {x for x in labels if words <= set(re.split(separators, x.lower()))}:
            return found
    return set()


def choose(problems: Iterable[Problem], problem_type: str | None, gpu: str | None) -> list[Problem]:
    """The problems that `problem_type` and `gpu` name. Naming none is an error."""
    problems = sorted(set(problems))
    types = _named(problem_type, {problem.type_label for problem in problems})
    gpus = _named(gpu, {problem.gpu_label for problem in problems})
    chosen = [x for x in problems if x.type_label in types and x.gpu_label in gpus]
    if not chosen:
        raise InputError(f"no data has that problem type and GPU. There is:\n{listing(problems)}")
    return chosen


def listing(problems: Iterable[Problem]) -> str:
    """The arguments that choose each problem, one problem to a line."""
    return "\n".join(
        f"  {option('problem_type', x.type_label)} {option('gpu', x.gpu_label)}" for x in problems
    )
