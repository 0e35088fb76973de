"""The token counts at which a server runs a model. A linear layer's token count is its N.

A decode step makes one token for each sequence, so it is small. A prefill step reads prompts.
"""

import math
import numbers
import re
from collections import defaultdict
from collections.abc import Iterable

from mlp_select.data.notes import Note, note
from mlp_select.errors import InputError, option, quote, within
from mlp_select.files.text import whole
from mlp_select.problems.sizes import INT32_MAX, Size
from mlp_select.rocm.call import Call

# vLLM captures a graph at each of these batch sizes, and pads a decode step up to the next one.
# SGLang captures one at 12 too.
DECODE_TOKENS = (1, 2, 4, 8, 12, *range(16, 256, 8), *range(256, 513, 16))
# Larger steps have any count. These spread up to the limit of both servers on an MI300X or later.
PREFILL_TOKENS = (768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384)
MOST_DECODE_TOKENS = DECODE_TOKENS[-1]

# A layer that was called at this many of `DECODE_TOKENS` suggests that graphs were captured.
_COUNTS_OF_A_SERVER = 3
_MOST_WEIGHTED = 2.0**52  # A count must stay exact as a float.

Tokens = str | int | Iterable[int | str]


def token_counts(tokens: Tokens) -> list[int]:
    """Parse token counts, given as numbers or as text with commas.

    >>> token_counts("1, 2,4,2"), token_counts([16, 8])
    ([1, 2, 4], [16, 8])
    """
    items = tokens if isinstance(tokens, Iterable) and not isinstance(tokens, str) else [tokens]
    words = [word for item in items for word in re.findall(r"[^\s,;]+", str(item))]
    with within(option("tokens")):
        if not words:
            raise InputError("expected counts such as 1,2,4")
        for word in words:
            if re.fullmatch(r"0\d\d", word):
                raise InputError(f"{quote(word)} seems to follow a thousands separator; remove it")
            if not 1 <= whole(word) <= INT32_MAX:
                raise InputError(f"a count must be from 1 up to 2^31, found {quote(word)}")
    return list(dict.fromkeys(map(whole, words)))


def is_decode(size: Size) -> bool:
    """Return whether a size could be that of a linear layer in a decode step."""
    _, tokens, batch, _ = size
    return batch == 1 and tokens <= MOST_DECODE_TOKENS


def weighted_for_decode(calls: Iterable[Call], weight: float) -> list[Call]:
    """Multiply the counts of the decode calls. A count stays whole, and does not fall to 0."""
    if not (isinstance(weight, numbers.Real) and 0 < weight < math.inf):
        raise InputError(f"{option('decode_weight')} must be above 0, found {quote(weight)}")

    def weighted(call: Call) -> Call:
        return call._replace(number=max(round(min(call.number * weight, _MOST_WEIGHTED)), 1))

    return [weighted(call) if call.number and is_decode(call.size) else call for call in calls]


def decode_note(recorded: Iterable[Call]) -> list[Note]:
    """Return a note if these calls look like those of a server that replays captured graphs."""
    counts = defaultdict(set)
    for call in recorded:
        m, tokens, batch, k = call.size
        if call.problem.transposes == "TN" and batch == 1 and tokens in DECODE_TOKENS:
            counts[m, k].add(tokens)
    if all(len(own) < _COUNTS_OF_A_SERVER for own in counts.values()):
        return []
    return [note("decode_understated", 1, detail=decode_advice())]


def decode_advice() -> str:
    """Return the sentence that tells why and how to weight decode."""
    return (
        "a replayed graph makes no hipBLASLt call, so a server's log or trace understates decode; "
        f"{option('decode_weight', 100)} counts each call of up to {MOST_DECODE_TOKENS} tokens "
        "100 times"
    )
