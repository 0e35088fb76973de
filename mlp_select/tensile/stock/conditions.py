"""Evaluate a library's predicates, as far as a type of call and a size settle them."""

from collections.abc import Callable, Iterable

from mlp_select.gemm.predicates import passes
from mlp_select.gemm.sizes import Size
from mlp_select.tensile.matching import Verdict
from mlp_select.tensile.predicates import Predicate, terms
from mlp_select.tensile.rules import SIZE_PREDICATES, rule_of, size_tests
from mlp_select.tensile.stock.call import TESTS, CallType

# Every call that `CallType` can describe passes these. The workspace is checked separately.
_ALWAYS = frozenset(
    """TruePred EqualityMatching RangeMatching GridBasedMatching PredictionMatching FreeSizeMatching
    KernelLanguageCompatible ActivationComputeType DataTypeE BiasDataTypeWhiteList BiasSrcWhiteList
    GateResidualDataTypeWhiteList SupportDeviceUserArguments DeterministicMode CDStridesEqual
    LDCEqualsLDD DataTypeMXSA DataTypeMXSB WorkspaceCheck""".split()  # noqa: SIM905
)
_NEVER = frozenset({"FalsePred", "ExperimentalDTree"})
_UNIT_STRIDES = frozenset({"StrideAEqual", "StrideBEqual", "StrideCEqual", "StrideDEqual"})

_IN_RULE = SIZE_PREDICATES - _NEVER

Condition = Callable[[Size], Verdict]


def all_hold(verdicts: Iterable[Verdict]) -> Verdict:
    """Return False if any verdict is False, or else None if any is unknown, or else True."""
    result: Verdict = True
    for verdict in verdicts:
        if verdict is False:
            return False
        if verdict is None:
            result = None
    return result


def _not(verdict: Verdict) -> Verdict:
    return None if verdict is None else not verdict


def _term_for_call(term: Predicate, call: CallType) -> Verdict:
    name, value = term["type"], term.get("value")
    if name in TESTS:
        return bool(TESTS[name](value, call))
    if name == "Or":
        return _not(all_hold(_not(for_call(child, call)) for child in value or ()))
    if name == "Not":
        return _not(for_call(term["value"], call))
    if name in _UNIT_STRIDES and (term.get("index"), value) == (0, 1):
        return True
    if name in _NEVER:
        return False
    return True if name in _ALWAYS else None


def for_call(predicate: Predicate, call: CallType) -> Verdict:
    """Return the verdict for all sizes, or None if it depends on the size or is unknown."""
    return all_hold(_term_for_call(term, call) for term in terms(predicate))


def _compound_condition(term: Predicate, call: CallType) -> Condition:
    if term["type"] == "Not":
        inner = condition(term["value"], call)
        return lambda size: _not(inner(size))
    if term["type"] == "Or":
        options = [condition(child, call) for child in term["value"]]
        return lambda size: _not(all_hold(_not(option(size)) for option in options))
    return lambda size: None


def condition(predicate: Predicate, call: CallType) -> Condition:
    """Return the verdict as a function of a size that fits in int32."""
    verdicts = [(term, _term_for_call(term, call)) for term in terms(predicate)]
    if any(verdict is False for _, verdict in verdicts):
        return lambda size: False
    unsettled = [term for term, verdict in verdicts if verdict is None]
    parts = [_compound_condition(x, call) for x in unsettled if x["type"] not in SIZE_PREDICATES]
    if tests := list(size_tests(unsettled)):
        rule = rule_of(tests, call.operands)
        parts.insert(0, lambda size: bool(passes(rule, size)))
    return lambda size: all_hold(part(size) for part in parts)


def call_verdicts(predicate: Predicate, call: CallType) -> list[tuple[str, Verdict]]:
    """Return the name and the verdict of each term that a solution's `Rule` does not hold."""
    others = (x for x in terms(predicate) if x["type"] not in _IN_RULE)
    return [(term["type"], _term_for_call(term, call)) for term in others]
