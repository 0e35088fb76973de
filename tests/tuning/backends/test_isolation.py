"""Telling a kernel that fails from a program that fails."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlp_select import Kernel, Problem
from mlp_select.data.timings import Pair, Timing
from mlp_select.problems.kernel_list import KernelList
from mlp_select.tuning.backends.backend import Crashes, Timer
from mlp_select.tuning.backends.process import Fault, Isolating, ProgramFails, refuted

KERNELS = tuple(map(Kernel, "abcd"))
PAIRS = [Pair((m, 1, 1, 1), kernel) for m in (1, 2, 3) for kernel in KERNELS]
WAYS_TO_FAIL = ["crash", "silent", "refuse", "exit"]


def runner(behaviour):
    """`behaviour` gives "ok", "poison" (refuse this and all later pairs) or a way to fail."""

    def attempt(requests):
        poisoned = False
        for request in requests:
            what = "refuse" if poisoned else behaviour(request.pair)
            poisoned |= what == "poison"
            if what == "crash":
                raise Fault("crashed", "boom")
            if what == "exit":
                break
            if what == "ok":
                yield request, Timing(*request.pair, request.stage, "ok", 1.0)
            elif what != "silent":
                yield request, Timing(*request.pair, request.stage, "cannot_run")
        return "nothing to say"

    return Isolating(attempt)


def name(x):
    return f"{x.kernel.name}{x.size[0]}"


def statuses(behaviour):
    timings = list(runner(behaviour)(PAIRS, "search"))
    found = {name(x): x.status for x in timings}
    assert len(found) == len(timings)
    return found


@pytest.mark.parametrize("how", ["silent", "refuse"])
@pytest.mark.parametrize("culprit", "acd")
def test_only_the_kernel_that_crashes_is_blamed(culprit, how):
    found = statuses(lambda x: {culprit: "crash", "b": how}.get(x.kernel.name, "ok"))
    expected = {"a": "ok", "b": "cannot_run", "c": "ok", "d": "ok", culprit: "crashed"}
    assert {(name[0], status) for name, status in found.items()} == set(expected.items())
    assert sum(name[0] != culprit for name in found) == 9


@pytest.mark.parametrize("how", ["exit", "poison"])
def test_a_kernel_that_silences_its_process_does_not_take_others_along(how):
    found = statuses(lambda x: how if x.kernel.name == "b" else "ok")
    assert {x: y for x, y in found.items() if y != "ok"} == {"b1": "crashed"}
    assert len(found) == 10


def test_a_size_that_crashes_every_kernel_is_given_up():
    found = statuses(lambda pair: "crash" if pair.size[0] == 2 else "ok")
    assert [x for name, x in found.items() if name[1] == "2"] == ["crashed"] * 2
    assert [x for name, x in found.items() if name[1] != "2"] == ["ok"] * 8


@pytest.mark.parametrize("how", WAYS_TO_FAIL)
def test_a_gpu_that_stops_working_is_no_fault_of_the_kernels(how):
    calls, kept = itertools.count(), []
    with pytest.raises(ProgramFails, match="check the GPU"):
        kept.extend(runner(lambda _: "ok" if next(calls) < 5 else how)(PAIRS, "search"))
    assert [x.status for x in kept] == ["ok"] * 5


@pytest.mark.parametrize("how", ["crash", "silent", "exit"])
def test_a_program_that_never_answers_is_an_error(how):
    with pytest.raises(ProgramFails, match="nothing could be timed"):
        statuses(lambda _: how)


@settings(max_examples=300)
@given(st.integers(1, 11), st.integers(1, 40), st.sampled_from(["crash", "silent", "exit"]))
def test_no_outage_leaves_a_false_fact(start, length, how):
    calls, kept = itertools.count(), []
    run = runner(lambda _: how if start <= next(calls) < start + length else "ok")
    try:
        kept.extend(run(PAIRS, "search"))
    except ProgramFails:
        assert len(kept) >= start
    else:
        assert len(kept) == len(PAIRS)
    assert {x.status for x in kept} == {"ok"}


def test_refusals_of_an_earlier_run_are_forgotten_only_if_they_are_false():
    def timer(behaviour):
        return Timer(Problem(), KernelList(KERNELS), runner(behaviour), False, Crashes())

    good = [Timing(*x, "search", "ok", 1.0) for x in PAIRS[:2]]
    refusals = [Timing(*x, "search", "cannot_run") for x in PAIRS[2:]]
    mended = timer(lambda x: "ok" if x.kernel.name == "a" else "refuse")
    assert refuted(mended, [*good, *refusals]) == refusals
    assert refuted(mended, [*refusals, *good]) == refusals
    assert refuted(mended, [*good, refusals[2]]) == [refusals[2]]
    assert refuted(timer(lambda x: "refuse"), [*good, *refusals]) == []
    assert refuted(timer(lambda x: 1 / 0), [refusals[0], *good]) == []
