"""The problem type and GPU within which kernels compete."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from mlp_select.errors import InputError


@dataclass(frozen=True, order=True)
class Problem:
    """Each format tells some of this. An empty field is unknown."""

    transposes: str = ""  # NN, NT, TN or TT
    types: str = ""  # "bf16", or "fp16*fp8>fp32" if A, B and the output differ
    family: str = ""  # the start of Tensile's kernel names, or PyTorch's operator
    epilogue: str = ""  # the fused features that a log names, or "plain"
    unit: str = ""  # "per-device" or "per-CU": speeds in the two do not compare
    gpu: str = ""  # the architecture, such as gfx942
    model: str = ""
    cu_count: str = ""
    build: str = ""  # the library build, where kernels are known only by their index in it

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(vars(self).values())

    @property
    def type_label(self) -> str:
        unit = self.unit if self.unit == "per-CU" else ""
        parts = (self.transposes, self.types, self.family, self.epilogue, unit, self.build)
        return " ".join(filter(None, parts)) or "unknown"

    @property
    def gpu_label(self) -> str:
        cu_count = self.cu_count and f"{self.cu_count}cu"
        return " ".join(filter(None, (self.gpu, self.model, cu_count))) or "unknown"

    def __str__(self) -> str:
        return f"problem type '{self.type_label}' on GPU '{self.gpu_label}'"

    def agrees_with(self, other: "Problem") -> bool:
        """Whether nothing that both know differs."""
        pairs = zip(self.fields, other.fields, strict=True)
        return all(a.lower() == b.lower() for a, b in pairs if a and b)

    def __or__(self, other: "Problem") -> "Problem":
        return Problem(*(a or b for a, b in zip(self.fields, other.fields, strict=True)))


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
    for separators in ("$^", r"[\s,]+", r"[\s,_]+"):
        words = set(re.split(separators, wanted.strip().lower()))
        if found := {x for x in labels if words <= set(re.split(separators, x.lower()))}:
            return found
    return set()


def choose(problems: Iterable[Problem], problem_type: str | None, gpu: str | None) -> list[Problem]:
    """The problems that `--problem-type` and `--gpu` name. Naming none is an error."""
    problems = sorted(set(problems))
    types = _named(problem_type, {problem.type_label for problem in problems})
    gpus = _named(gpu, {problem.gpu_label for problem in problems})
    chosen = [x for x in problems if x.type_label in types and x.gpu_label in gpus]
    if not chosen:
        raise InputError(f"no data has that problem type and GPU. There is:\n{listing(problems)}")
    return chosen


def listing(problems: Iterable[Problem]) -> str:
    """The flags that choose each problem, one problem to a line."""
    return "\n".join(f"  --problem-type '{x.type_label}' --gpu '{x.gpu_label}'" for x in problems)
