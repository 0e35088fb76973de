"""Find the labels of problem types or GPUs that a user's words name."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

from mlp_select.gemm.elements import element_type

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
    # An earlier release printed "unknown" for labels that are now known.
    return set(labels) if wanted == "unknown" else set()
