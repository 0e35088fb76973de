"""A selector as one C99 header. The templates hold the code, and this module the numbers."""

import hashlib
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jinja2
import numpy as np

from mlp_select.errors import InputError, option, quote
from mlp_select.exporters.c_constraints import constraint_code
from mlp_select.exporters.portable import portable
from mlp_select.model.network import Layer, Network, Ranges, joined
from mlp_select.model.pick import runtime_order
from mlp_select.model.selector import Selector
from mlp_select.problems.kernel import Kernel, Setting
from mlp_select.problems.kernel_list import KernelList
from mlp_select.problems.predicates import Rule
from mlp_select.problems.sizes import CLAMP, INT64_MAX

DEFAULT_PREFIX = "mlp_select"

_LANES = 8  # This many floats fill a vector of AVX, or two of SSE or NEON.
_WIDEST_STRIP = 56  # This many floats fill 14 of SSE's 16 registers.
# A layer is written out term by term if it is at most this full: a scalar term costs a little more
# than one of SSE's vectors. The second limit keeps the compile quick.
_SPARSE_SHARE = 1 / 5
_MOST_TERMS = 2048
_PREFIX = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


class _Step(NamedTuple):
    """A layer that reads a stretch of the array of all units, and writes the stretch after it."""

    start: int
    kernel: np.ndarray  # [in, out]
    biases: np.ndarray  # [1, out], or [1 + boxes, out] in the block that the ranges change
    relu: bool

    @property
    def end(self) -> int:
        return self.start + len(self.kernel)

    @property
    def strips(self) -> int:
        return math.ceil(self.kernel.shape[1] / _WIDEST_STRIP)

    @property
    def strip(self) -> int:
        """The number of outputs that are summed at once, rounded up to whole vectors."""
        return math.ceil(self.kernel.shape[1] / self.strips / _LANES) * _LANES

    @property
    def width(self) -> int:
        """The number of outputs, padded to whole strips."""
        return self.strips * self.strip

    @property
    def is_sparse(self) -> bool:
        terms = int(np.count_nonzero(self.kernel))
        few = terms <= _SPARSE_SHARE * self.kernel.size and terms + self.width <= _MOST_TERMS
        return few and len(self.biases) == 1

    def padded(self, rows: np.ndarray) -> np.ndarray:
        return np.pad(rows, ((0, 0), (0, self.width - rows.shape[1])))

    def sums(self) -> Iterator[str]:
        """Yield each output as a C expression of the units `u`."""
        for column, bias in zip(self.kernel.T, self.biases[0], strict=True):
            terms = [f"{_number(column[i])} * u[{self.start + i}]" for i in np.flatnonzero(column)]
            if bias or not terms:
                terms.append(_number(bias))
            yield " + ".join(terms).replace("+ -", "- ")


def _steps(network: Network, ranges: Ranges | None, order: np.ndarray) -> list[_Step]:
    """Return the layers, for units that lie as features, hidden, outputs, ..., and logits."""
    steps, start = [], 0
    for number, block in enumerate(network.blocks):
        variants = [block]
        if ranges is not None and ranges.block == number:
            variants += [ranges.folded(network, i).blocks[number] for i in range(len(ranges.boxes))]
        for layers in ([x.linear1 for x in variants], [joined(x) for x in variants]):
            biases = np.stack([layer.bias for layer in layers])
            steps.append(_Step(start, np.asarray(layers[0].kernel), biases, relu=True))
        start = steps[-1].end
    kernel, bias = Layer(*(np.asarray(x)[..., order] for x in network.dense))
    return [*steps, _Step(start, np.asarray(kernel), np.asarray(bias)[None], relu=False)]


def _number(value: object) -> str:
    """Return a C literal. A float gets the fewest digits that preserve it as a float32."""
    return f"{np.float32(value)!s}f" if isinstance(value, float | np.floating) else str(value)


def _numbers(values: Iterable[object]) -> str:
    """Return the inside of an initialiser, on as many lines as it needs."""
    flat = values.ravel() if isinstance(values, np.ndarray) else values
    text = ", ".join(map(_number, flat))
    return "\n    ".join(textwrap.wrap(text, 96, break_on_hyphens=False))


def _rule(rule: Rule) -> str:
    floats = rule._replace(
        intensity=tuple(map(float, rule.intensity)),
        element_bytes=tuple(map(float, rule.element_bytes)),
    )
    return ", ".join(f"{{{_numbers(x)}}}" if isinstance(x, tuple) else str(x) for x in floats)


def _string(text: str) -> str:
    """Return a literal that holds `text` in UTF-8. A `?` is escaped, as it can start a trigraph."""
    characters = (
        chr(byte) if ord(" ") <= byte <= ord("~") and byte not in b'"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="backslashreplace")
    )
    return '"' + "".join(characters) + '"'


def _settings(kernels: Sequence[Kernel]) -> dict[str, list[str]]:
    """Return for each setting the inside of each kernel's initialiser: a text and a number."""

    def initialiser(value: Setting) -> str:
        is_whole = isinstance(value, int) and abs(value) <= INT64_MAX
        return f"{_string(str(value))}, {int(value) if is_whole else 0}"  # type: ignore[arg-type]

    return {
        name: column.look_up(list(map(initialiser, column.values)), "NULL, 0").tolist()
        for name, column in KernelList(kernels).settings.items()
    }


def _argument(position: int, name: str) -> str:
    """Return a C identifier for a dimension. With its number, it is no keyword or macro."""
    return "_".join([f"d{position}", *re.findall(r"[A-Za-z0-9]+", name[:40])])


def encode_c(selector: Selector, *, prefix: str = DEFAULT_PREFIX) -> bytes:
    """Return a header whose `<prefix>_pick` and `<prefix>_rank` give what `pick` and `top_k` do."""
    if not isinstance(prefix, str) or not _PREFIX.fullmatch(prefix):
        raise InputError(
            f"{option('prefix')} must be a letter followed by letters, digits or underscores, "
            f"found {quote(prefix)}"
        )
    network, ranges, rules, rule_of = portable(selector)
    order = runtime_order(selector.table)
    steps, kernels = _steps(network, ranges, order), tuple(selector.solutions[i] for i in order)
    validity = selector.validity and replace(selector.validity, kernels=kernels)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(numbers=_numbers, rule=_rule, string=_string)
    template = "c_header_gemm.h.jinja" if selector.space.is_gemm else "c_header_named.h.jinja"
    code = environment.get_template(template).render(
        p=prefix.rstrip("_"),
        problem=selector.problem.key,
        dimensions=selector.space.dimensions,
        arguments=[_argument(*x) for x in enumerate(selector.space.names)],
        names=[kernel.name for kernel in kernels],
        settings=_settings(kernels),
        constraints=validity and constraint_code(validity),
        indices=sorted(selector.table),
        rules=rules,
        rule_of=rule_of[order],
        boxes=ranges.boxes if ranges else (),
        network=network,
        steps=steps,
        units=max(step.end + step.width for step in steps),
        features=len(network.mean),
        clamp=CLAMP,
        widest_strip=_WIDEST_STRIP,
    )
    # Another selector under the same prefix must fail to compile, not be skipped in silence.
    guard = f"MLP_SELECT_{hashlib.sha256(code.encode()).hexdigest()[:16].upper()}_H"
    return f"#ifndef {guard}\n#define {guard}\n\n{code}\n#endif\n".encode()
