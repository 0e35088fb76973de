"""hipBLASLt's override file and PyTorch's result file, from simulated timings."""

import csv
from dataclasses import replace

import pytest
import samples
import stock
from stock import ALL, MIB, best, call

import mlp_select as ms
from mlp_select.exporters.deploy.placement import Overrides, with_overrides
from mlp_select.problems.kernel import without_indices

SIZES = stock.measured_sizes(60)
FIRST, SECOND = SIZES[10], SIZES[40]
UNSEEN, FAR = (504, 520, 1, 512), (512, 512, 64, 512)
VALIDATORS = (
    "Validator,PT_VERSION,2.8.0\nValidator,HIPBLASLT_VERSION,100000-1a2b3c4d\n"
    "Validator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-\nValidator,ROCBLAS_VERSION,5.0.0.5e6f\n"
)


@pytest.fixture(scope="module")
def selector(tmp_path_factory):
    log = stock.bench_log(tmp_path_factory.mktemp("log") / "bench.log", stock.timings(SIZES))
    return ms.fit(ms.read_benchmarks(log), samples.TINY)


@pytest.fixture
def export(selector, tmp_path):
    """The text of the export, for a workload of these lines."""

    def run(to, *lines, selector=selector, **options):
        (tmp_path / "calls").write_text("".join(lines))
        if to == "tunableop" and "Validator" not in "".join(lines):
            (tmp_path / "theirs.csv").write_text(options.pop("validators", VALIDATORS))
            options["validators"] = tmp_path / "theirs.csv"
        workload = tmp_path / "calls" if lines else None
        ms.export(selector, tmp_path / "out", to=to, workload=workload, force=True, **options)
        return (tmp_path / "out").read_bytes().decode()

    return run


def overrides(text):
    """As ROCm 6.4 reads it, by position; and checked to be what later versions read by name."""
    version, *lines = text.split("\n")[:-1]
    assert version == "Git Version: 1a2b3c4d5e"
    found = {}
    for header, line in zip(lines[::2], lines[1::2], strict=True):
        fields = line.split(",")
        (named,) = csv.DictReader([header, line])
        names = "transA transB batch_count m n k a_type c_type compute_type solution_index"
        positional = [fields[i] for i in (0, 1, 3, 4, 5, 6, 17, 19, 21, 34)]
        assert (len(fields), [named[x] for x in names.split()]) == (37, positional)
        assert positional[:2] + positional[6:9] == ["N", "N", "f16_r", "f16_r", "f32_r"]
        size = tuple(int(fields[i]) for i in (4, 5, 3, 6))
        assert size not in found
        found[size] = int(fields[34])
    return found


def test_override_has_measured_winners_and_nearby_picks(export):
    lines = [call(x) for x in (FIRST, FIRST, UNSEEN, FAR)] + [call(SECOND, transposes="TN")]
    found = overrides(export("override", *lines))
    assert found.keys() == {FIRST, UNSEEN}
    assert found[FIRST] == best(FIRST)
    assert stock.holds(ALL[found[UNSEEN]]["problemPredicate"], UNSEEN)


@pytest.mark.parametrize("limit", [0, 32 * MIB])
def test_override_keeps_to_the_workspace(export, limit):
    assert overrides(export("override", workspace=limit)) == {x: best(x, limit) for x in SIZES}


def test_override_takes_a_list_of_sizes(export):
    assert overrides(export("override", "{}x{}x{}x{}\n".format(*FIRST))) == {FIRST: best(FIRST)}


def test_override_needs_the_revision_of_the_timed_build(export, selector):
    unknown = selector.replace(problem=selector.problem.on(revision=""))
    assert overrides(export("override", selector=unknown, revision="1a2b3c4d5e"))
    for options, message in (
        ({"selector": unknown}, "pass `revision`"),
        ({"selector": unknown, "revision": "a\nT,N"}, "cannot hold the revision"),
        ({"revision": "ffffff"}, "an index names another solution"),
    ):
        with pytest.raises(ms.InputError, match=message):
            export("override", **options)


def test_a_library_gives_indices_to_names(export, tmp_path):
    timings = stock.timings(SIZES, {i: x for i, x in ALL.items() if i not in (101, 107)})
    named = replace(timings, solutions=[x.plain_name for x in timings.solutions])
    selector = ms.fit(named, samples.TINY)
    with pytest.raises(ms.InputError, match="no solution index"):
        export("override", selector=selector)
    library = stock.install(tmp_path / "library")
    found = overrides(export("override", selector=selector, library=library, revision="1a2b3c4d5e"))
    assert all(found[x] == best(x) for x in SIZES if best(x) not in (101, 107))


def runnable(size):
    """The solutions that run the size with no workspace, the slowest first."""
    fitting = (x for x in ALL.values() if stock.holds(x["problemPredicate"], size))
    ordered = sorted(fitting, key=lambda x: -stock.seconds(x, size))
    return [x["index"] for x in ordered if not stock.workspace(x, size)]


def key(size, operator="GemmTunableOp_Half_NN", lda=0):
    m, n, _, k = size
    return f"{operator},nn_{m}_{n}_{k}_ld_{lda or m}_{k}_{m}"


def test_tunableop_names_only_what_was_seen_to_run(export):
    lines = [
        call(FIRST),
        call(UNSEEN),
        call(FIRST, "--bias_vector"),
        call(SECOND, "--lda 8192"),
        call(SECOND, f"--lda {1 << 24}"),
        call(FAR),
    ]
    assert export("tunableop", *lines) == VALIDATORS + (
        f"{key(FIRST)},Gemm_Hipblaslt_{best(FIRST)},0\n"
        f"{key(UNSEEN)},Default,0\n"
        f"{key(FIRST, 'GemmAndBiasTunableOp_Half_NN')},Default,0\n"
        f"{key(SECOND, lda=8192)},Gemm_Hipblaslt_{best(SECOND)},0\n"
        f"{key(SECOND, lda=1 << 24)},Default,0\n"
        "GemmStridedBatchedTunableOp_Half_NN,nn_512_512_512_B_64_ld_512_512_512,Default,0\n"
    )


def test_tunableop_needs_less_than_the_whole_workspace(export):
    size = next(x for x in SIZES if stock.workspace(ALL[best(x)], x))
    needed = stock.workspace(ALL[best(size)], size)
    for limit in (needed, needed + 1):
        text = export("tunableop", call(size), workspace=limit)
        assert text.endswith(f"Gemm_Hipblaslt_{best(size, limit - 1)},0\n")


def test_calls_that_share_a_key_must_all_have_been_timed(export, selector):
    biased = selector.replace(problem=replace(selector.problem, epilogue="bias"))
    lines = [call(FIRST, "--bias_vector"), call(FIRST, "--bias_vector --activation_type gelu")]
    assert "Gemm_Hipblaslt" in export("tunableop", lines[0], selector=biased)
    assert export("tunableop", *lines, selector=biased).endswith(",Default,0\n")


def test_a_users_winner_stays_unless_it_was_timed_and_lost(export):
    slower = next(i for i in runnable(FIRST) if i != best(FIRST))
    theirs = [
        f"{key(FIRST)},Gemm_Hipblaslt_{slower},0.1\n",
        f"{key(FIRST, lda=8192)},Gemm_Hipblaslt_{slower},0.2\n",
        f"{key(SECOND)},Gemm_Rocblas_7,0.3\n",
        f"{key(SIZES[20])},Default,0.4\n",
        f"{key(SIZES[21])},Gemm_Hipblaslt_999999,0.5\n",
        f"{key(UNSEEN)},Gemm_Rocblas_8,0.6\n",
    ]
    expected = VALIDATORS + f"{key(FIRST)},Gemm_Hipblaslt_{best(FIRST)},0\n" + "".join(theirs[1:])
    assert export("tunableop", VALIDATORS, *theirs) == expected
    assert export("tunableop", call(FIRST), validators=VALIDATORS + "".join(theirs)) == expected


def test_winners_of_another_build_are_not_carried_over(selector, tmp_path, cli):
    ms.save(selector, tmp_path / "s")
    rows = f"{key(FIRST)},Gemm_Rocblas_7,0.1\n{key(UNSEEN)},Gemm_Hipblaslt_5,0.1\n"
    (tmp_path / "old.csv").write_text(VALIDATORS.replace("1a2b3c4d", "0ld") + rows)
    (tmp_path / "new.csv").write_text(VALIDATORS)
    options = ["--workload", tmp_path / "old.csv", "--validators", tmp_path / "new.csv"]
    assert "another build" in cli("export", tmp_path / "s", *options, "-o", tmp_path / "o.csv").err
    assert (tmp_path / "o.csv").read_text() == VALIDATORS + (
        f"{key(FIRST)},Gemm_Hipblaslt_{best(FIRST)},0\n{key(UNSEEN)},Default,0\n"
    )


def tuning_row(size, index, lda=0):
    m, n, _, k = size
    fields = f"N,N,0,1,{m},{n},{k},1,{lda or m},0,0,{k},0,{m},0,{m},0,{'f16_r,' * 4}f32_r"
    return f"{fields},0,0,0,0,0,none,0,f32_r,512,900,80,3.5,{index},gfx942,304\n"


@pytest.mark.parametrize("revision", ["1a2b3c4d5e", "0ld"])
def test_an_override_files_own_winners_stay(export, revision):
    slower = next(i for i in runnable(FIRST) if i != best(FIRST))
    theirs = [tuning_row(FIRST, slower), tuning_row(SECOND, 9999), tuning_row((9, 9, 1, 9), 8)]
    text = export("override", f"Git Version: {revision}\n", *theirs)
    is_kept = revision != "0ld"
    assert [row in text for row in theirs] == [False, is_kept, is_kept]
    assert overrides(text)[FIRST] == best(FIRST)
    strided = [tuning_row(FIRST, slower, lda=4096), tuning_row(FIRST, slower)]
    text = export("override", "Git Version: 1a2b3c4d5e\n", *strided)
    assert text.splitlines(keepends=True)[2::2] == strided


def test_what_tune_decided_holds_in_the_exports(export, selector):
    other = next(i for i in runnable(SECOND) if i != best(SECOND))
    exact = {SECOND: ms.Kernel(ALL[other]["name"], index=other)}
    decided = with_overrides(selector, Overrides({FIRST}, True, exact))
    lines = map(call, (FIRST, SECOND, UNSEEN))
    assert overrides(export("override", *lines, selector=decided)) == {SECOND: other}
    assert export("tunableop", call(FIRST), selector=decided).endswith(",Default,0\n")


def test_an_index_does_not_outlive_its_build(export, selector):
    upgraded = selector.replace(
        solutions=without_indices(selector.solutions), problem=selector.problem.on(revision="ffff")
    )
    with pytest.raises(ms.InputError, match="no solution index"):
        export("override", selector=upgraded)


def test_pytorch_before_2_7_has_other_signatures(export):
    m, n, _, k = FIRST
    text = export("tunableop", call(FIRST), validators=VALIDATORS.replace("2.8.0", "2.6.0"))
    assert text.endswith(f"Half_NN,nn_{m}_{n}_{k},Gemm_Hipblaslt_NN_{best(FIRST)},0\n")


@pytest.mark.parametrize(
    ("validators", "message"),
    [
        (f"{key(FIRST)}\n", "without its own Validator lines"),
        (VALIDATORS.replace("1a2b3c4d", "99887766"), "an index names another solution"),
        (VALIDATORS.replace("gfx942", "gfx950"), "the validators for gfx950"),
    ],
)
def test_tunableop_refuses_another_machine(export, validators, message):
    with pytest.raises(ms.InputError, match=message):
        export("tunableop", call(FIRST), validators=validators)


def test_the_command(cli, selector, tmp_path):
    ms.save(selector, tmp_path / "all/one")
    (tmp_path / "calls.log").write_text(call(FIRST) + call(FAR))
    start = ["export", tmp_path / "all", "--workload", tmp_path / "calls.log", "-o"]
    result = cli(*start, tmp_path / "my file", "--to", "override")
    assert f"HIPBLASLT_TUNING_OVERRIDE_FILE='{tmp_path}/my file'" in result.out
    summary = cli(*start, tmp_path / "b", "--to", "Override", "--json").json
    assert (summary["format"], summary["rows"], summary["left"]) == ("override", 1, 1)
    assert "--workload is for --to 'override' or" in cli(*start, tmp_path / "c.h").err
    assert "--to must be one of" in cli(*start, tmp_path / "c", "--to", "rust").err
    assert "--validators" in cli(*start, tmp_path / "c", "--to", "tunableop").err
    assert cli("export", tmp_path / "all/one", "-o", tmp_path / "c.h", "--prefix", "gemm").code == 0
    assert "gemm_pick(" in (tmp_path / "c.h").read_text()


def test_without_a_format_the_flags_tell_it_or_the_choices_are_named(cli, selector, tmp_path):
    ms.save(selector, tmp_path / "s")
    start = ["export", tmp_path / "s", "-o"]
    assert cli(*start, tmp_path / "a.csv", "--revision", "1a2b3c", "--json").json["rows"]
    for name in ("lib.yaml", "b.csv", "folder"):
        result = cli(*start, tmp_path / name)
        assert result.code == 2
        assert all(f"--to '{x}'" in result.err for x in ("logic", "override", "vllm", "c"))
