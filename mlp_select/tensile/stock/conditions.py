"""A library's predicates, evaluated as far as a call and a size settle them."""

from collections.abc import Callable, Iterable, Iterator

from mlp_select.gemm.predicates import passes
from mlp_select.gemm.sizes import Size
from mlp_select.tensile.matching import Verdict
from mlp_select.tensile.rules import rule_from_runtime
from mlp_select.tensile.stock.call import TESTS, Call, Predicate

# Those that `rules.py` turns into a `Rule`.
_ON_SIZE = frozenset(
    """Free0SizeMultiple Free1SizeMultiple BoundSizeMultiple LeadingFree0SizesGreaterOrEqual
    LeadingFree1SizesGreaterOrEqual SizeEqual SizeMultiple SizeGreaterThan SizeLessThan
    SizeInRange BatchSizeEqual
    GlobalSplitUCheckMinK BufferLoadOffsetLimitCheck BufferLoadOffsetLimitCheck_Beta
    BufferStoreOffsetLimitCheck WorkgroupNumberCheck SynchronizerSizeCheck AIGreaterThanEqual
    AILessThanEqual""".split()  # noqa: SIM905
)
# Those that every call of the kind that we model passes. The workspace is checked apart.
_ALWAYS = frozenset(
    """TruePred EqualityMatching RangeMatching GridBasedMatching PredictionMatching FreeSizeMatching
    KernelLanguageCompatible ActivationComputeType DataTypeE BiasDataTypeWhiteList BiasSrcWhiteList
    SupportDeviceUserArguments DeterministicMode CDStridesEqual LDCEqualsLDD DataTypeMXSA
    DataTypeMXSB WorkspaceCheck""".split()  # noqa: SIM905
)
# The experimental rows need an environment variable.
_NEVER = frozenset({"FalsePred", "ExperimentalMLP", "ExperimentalDTree", "ExperimentalStreamK"})
_UNIT_STRIDES = frozenset({"StrideAEqual", "StrideBEqual", "StrideCEqual", "StrideDEqual"})

Condition = Callable[[Size], Verdict]


def _all(verdicts: Iterable[Verdict]) -> Verdict:
    result: Verdict = True
    for verdict in verdicts:
        if verdict is False:
            return False
        if verdict is None:
            result = None
    return result


def _not(verdict: Verdict) -> Verdict:
    return None if verdict is None else not verdict


def terms(predicate: Predicate) -> Iterator[Predicate]:
    """The predicates that must all hold."""
    if predicate["type"] == "And":
        for child in predicate["value"]:
            yield from terms(child)
    elif predicate["type"] == "AMDGPU":
        yield from terms(predicate["value"])
    else:
        yield predicate


def _term_for_call(term: Predicate, call: Call) -> Verdict:
    name, value = term["type"], term.get("value")
    if name in TESTS:
        return bool(TESTS[name](value, call))
    if name == "Or":
        return _not(_all(_not(for_call(child, call)) for child in value or ()))
    if name == "Not":
        return _not(for_call(term["value"], call))
    if name in _UNIT_STRIDES and (term.get("index"), value) == (0, 1):
        return True
    if name in _NEVER:
        return False
    return True if name in _ALWAYS else None


def for_call(predicate: Predicate, call: Call) -> Verdict:
    """The verdict for every size. None if it turns on the size, or on something unknown."""
    return _all(_term_for_call(term, call) for term in terms(predicate))


def _term_condition(term: Predicate, call: Call) -> Condition:
    name = term["type"]
    if name == "SizeInRange":
        dimension, low, end = term["index"], term["value"].get("min", 0), term["value"].get("max")
        return lambda size: low <= size[dimension] and (end is None or size[dimension] < end)
    if name in _ON_SIZE:
        rule = rule_from_runtime({"problemPredicate": term}, call.operands)
        return lambda size: bool(passes(rule, size))
    if name == "Not":
        inner = condition(term["value"], call)
        return lambda size: _not(inner(size))
    if name == "Or":
        options = [condition(child, call) for child in term["value"]]
        return lambda size: _not(_all(_not(option(size)) for option in options))
    return lambda size: None


def condition(predicate: Predicate, call: Call) -> Condition:
    """The verdict as a function of a size within int32."""
    verdicts = [(term, _term_for_call(term, call)) for term in terms(predicate)]
    if any(verdict is False for _, verdict in verdicts):
        return lambda size: False
    open_terms = [_term_condition(term, call) for term, verdict in verdicts if verdict is None]
    return lambda size: _all(term(size) for term in open_terms)


def serves(predicate: Predicate, call: Call) -> Verdict:
    """A solution's verdict on all but the size conditions that its `Rule` holds."""
    others = (term for term in terms(predicate) if term["type"] not in _ON_SIZE)
    return _all(_term_for_call(term, call) for term in others)
