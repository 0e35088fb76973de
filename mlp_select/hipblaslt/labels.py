"""A call's problem type as a few words, such as `TN bf16 bias`, and the way back."""

import re

from mlp_select.errors import InputError, quote
from mlp_select.gemm import epilogue
from mlp_select.gemm.elements import is_known, labels_in, type_label
from mlp_select.gemm.problem import Problem

_TYPES = re.compile(r"\w+(?:\*\w+)?(?:>\w+)?", re.ASCII)
_EPILOGUE_WORD = re.compile(r"[a-z][\w=/.-]*", re.ASCII)


def computation(problem: Problem) -> Problem:
    """Return what a call computes, without the device, the build or the operator that made it."""
    return Problem(problem.transposes, problem.types, epilogue=problem.epilogue)


def _is_epilogue_word(word: str) -> bool:
    """Return whether the word is "plain", or a common feature such as a bias or an activation."""
    return epilogue.serves(word, epilogue.PLAIN)


def labelled_problem(label: str) -> Problem:
    """Parse the `type_label` of a `computation`.

    >>> labelled_problem("tn F8>BF16 scaled bias").type_label
    'TN fp8>bf16 bias+scaled'
    """
    words = [x for x in re.split(r"[\s,]+", label.lower()) if x not in ("", "unknown")]
    transposes = words.pop(0).upper() if words and re.fullmatch("[ntc]{2}", words[0]) else ""
    types = ""
    if words and _TYPES.fullmatch(words[0]) and not _is_epilogue_word(words[0]):
        names = labels_in(words[0])
        if is_known(names[0]) or len(words) > 1:
            types, words = type_label(*names), words[1:]
    words = [part for word in words for part in word.split("+")]
    is_stated = transposes or types or all(map(_is_epilogue_word, words))
    if not (is_stated and all(map(_EPILOGUE_WORD.fullmatch, words))):
        raise InputError(
            "a problem type is the transposes, the data types and the epilogue, such as "
            f"'TN bf16 bias'; found {quote(label)}"
        )
    return Problem(transposes, types, epilogue=epilogue.label(words) if words else "")
