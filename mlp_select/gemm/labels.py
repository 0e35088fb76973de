"""Which labels of problem types or GPUs a user's words name."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

from mlp_select.gemm.elements import element_type

T = TypeVar("T")

_SEPARATORS = (r"[\s,]+", r"[\s,_]+", r"[\s,_+=>-]+")  # tried in turn, each finer than the last
_TARGET_FEATURES = re.compile(r"(?<=\w)(:(sramecc|xnack)[-+])+")


def plain_architecture(text: str) -> str:
    """gfx942 for `gfx942:sramecc+:xnack-`."""
    return _TARGET_FEATURES.sub("", text)


def _words(text: str, separators: str) -> set[str]:
    spelled = " ".join(element_type(word).label or word for word in text.lower().split())
    return set(re.split(separators, plain_architecture(spelled)))


def named(
    wanted: str | None, labels: Mapping[T, str], aliases: Mapping[T, Collection[str]]
) -> set[T]:
    """Those that `wanted` names: in full, by whole fields, or else by words of them.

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
    return set(labels) if wanted == "unknown" else set()  # an earlier release knew less
