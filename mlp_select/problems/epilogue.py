"""`Problem.epilogue`: what a GEMM does beside multiplying, as words joined by "+".

A word of the form `name=value` is a detail, which only some formats tell.
"""

from collections.abc import Iterable

from mlp_select.problems.elements import element_type

PLAIN = "plain"
ANY_ACTIVATION = "activation"
OFF = frozenset({"", "0", "0.0", "false", "no", "off", "none", "null", "nan"})
ON = frozenset({"1", "1.0", "true", "yes", "on"})

_ACTIVATIONS = frozenset(
    {"relu", "gelu", "swish", "silu", "sigmoid", "tanh", "clamp", "abs", "exp"}
    | {"leakyrelu", "clippedrelu", "geluscaling", "dgelu", "drelu"}
)
_SCALES = ("scaled", "scaled-vector", "scaled-block", "scaled-cd", "scaled-alpha")
_ORDER = ("bias", "grouped", "gradient", *_SCALES, ANY_ACTIVATION, *sorted(_ACTIVATIONS))
# A kernel that is built with one of these also runs calls without it.
_OPTIONAL = frozenset({"bias", *_SCALES, ANY_ACTIVATION, *_ACTIVATIONS} - {"scaled-block"})


def label(features: Iterable[str]) -> str:
    """Join the words of an epilogue in one fixed order.

    >>> label(["relu", "bias"]), label([])
    ('bias+relu', 'plain')
    """
    given = set(features) - {"", PLAIN}
    ordered = [word for word in _ORDER if word in given] + sorted(given - set(_ORDER))
    return "+".join(ordered) or PLAIN


def words(epilogue: str) -> set[str]:
    """Return the words of an epilogue, without its details."""
    return {word for word in epilogue.lower().split("+") if "=" not in word} - {"", PLAIN}


def _details(epilogue: str) -> dict[str, str]:
    pairs = (word.partition("=") for word in epilogue.lower().split("+"))
    return {name: value for name, equals, value in pairs if equals}


def compute_word(compute: str, a: str, out: str) -> str:
    """Return the label of the compute type, or nothing if it is the usual one for these types."""
    usual = {"fp32"}
    if a.startswith("int"):
        usual.add("int32")
    elif element_type(out).bytes > 4:
        usual.add(out)
    return "" if compute in usual else compute


def serves(offered: str, wanted: str) -> bool:
    """Return whether kernels built for `offered` run calls with `wanted`, as far as is known.

    >>> serves("bias+activation", "relu"), serves("plain", "bias"), serves("swizzle-a", "plain")
    (True, False, False)
    """
    if not (offered and wanted):
        return True
    has, needs = words(offered), words(wanted)
    if ANY_ACTIVATION in has:
        has |= _ACTIVATIONS
    stated = _details(wanted)
    same_details = all(stated.get(name, x) == x for name, x in _details(offered).items())
    return same_details and needs <= has and has - needs <= _OPTIONAL


def coarsened(epilogue: str) -> set[str]:
    """Return the words that a card of format 1 has for this epilogue."""
    found = words(epilogue)
    kept = found & {"bias", "grouped", "gradient", "xf32", *_ACTIVATIONS}
    return kept | {"scaled"} if found & set(_SCALES[:4]) else kept
