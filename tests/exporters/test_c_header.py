import shutil
import subprocess

import exported
import numpy as np
import pytest
from samples import random_selector

import mlp_select as ms
from mlp_select.exporters.c_header import encode_c
from mlp_select.gemm.predicates import Rule

pytestmark = pytest.mark.skipif(
    not (shutil.which("cc") and shutil.which("c++")), reason="needs a C and a C++ compiler"
)

WARNINGS = "-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wdouble-promotion -Werror"
COMPILERS = {
    "c": "cc -std=c99 -O2",
    "c++": "c++ -x c++ -std=c++11 -march=native -fsanitize=undefined -fno-sanitize-recover",
    "no vectors": "cc -std=c99 -DMLP_SELECT_PLAIN_C",
}
MAIN = """
#include <stdio.h>
#define NAMES(p) for (i = 0; i < p##_count; i++) { \\
    if (p##_name(p##_indices[i]) != p##_names[i] || p##_name(-1) || p##_name(9999)) return 1; \\
    printf("%d:%s%c", p##_indices[i], p##_names[i], 0); }
int main(void) {
    int64_t x[4];
    int i;
    while (fread(x, sizeof x, 1, stdin) == 1) { PICKS }
    printf("%c", 0);
    NAMES(foreign)
    return 0;
}
"""


def compile_c(folder, source, compiler=COMPILERS["c"]):
    (folder / "main.c").write_text(source)
    command = [*compiler.split(), *WARNINGS.split(), "main.c", "-o", "main", "-lm"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("language", COMPILERS)
def test_headers_compile_together_without_warnings_and_pick_as_the_selectors_do(
    tuned, tmp_path, language
):
    selectors, sizes = exported.selectors(tuned), exported.sizes()
    for prefix, selector in selectors.items():
        (tmp_path / f"{prefix}.h").write_bytes(encode_c(selector, prefix=prefix))
    includes = "".join(f'#include "{prefix}.h"\n' for prefix in [*selectors, "foreign"])
    calls = "".join(f'printf("%d ", {x}_pick(x[0], x[1], x[2], x[3]));' for x in selectors)
    built = compile_c(tmp_path, includes + MAIN.replace("PICKS", calls), COMPILERS[language])
    assert (built.returncode, built.stderr) == (0, "")

    given = np.vstack([sizes, exported.INVALID]).tobytes()
    ran = subprocess.run(tmp_path / "main", input=given, capture_output=True, check=True)
    numbers, *names, _ = ran.stdout.decode().split("\0")
    picks = np.array(numbers.split(), int).reshape(-1, len(selectors)).T
    for selector, own in zip(selectors.values(), picks, strict=True):
        exported.assert_same_picks(selector, sizes, own[: len(sizes)])
        assert own[len(sizes) :].tolist() == [-1] * len(exported.INVALID)
    foreign = selectors["foreign"]
    assert names == [f"{index}:{foreign.name(index)}" for index in sorted(foreign.table)]


def test_the_sizes_reach_every_kernel_the_fallback_and_no_kernel():
    selector, sizes = exported.foreign(), exported.sizes()
    picks = np.asarray(selector.pick(sizes))
    tops = np.array(selector.table)[np.asarray(selector.logits(sizes)).argmax(axis=1)]
    assert set(picks[picks != tops].tolist()) == {-1, *selector.table}


def test_the_default_prefix_and_two_selectors_under_one_prefix(tmp_path):
    (tmp_path / "a.h").write_bytes(encode_c(random_selector()))
    (tmp_path / "b.h").write_bytes(encode_c(random_selector(seed=1), prefix="mlp_select_"))
    main = "int main(void) { return mlp_select_pick(1, 1, 1, 1) < 0; }\n"
    assert compile_c(tmp_path, '#include "b.h"\n' + main).returncode == 0
    assert (
        "mlp_select_count" in compile_c(tmp_path, '#include "a.h"\n#include "b.h"\n' + main).stderr
    )


def test_the_encoder_is_written_without_its_zeros(tuned):
    header = encode_c(tuned).decode()
    assert "mlp_select_weights1[" not in header
    assert "mlp_select_weights" in header


def test_the_struct_has_the_fields_of_a_rule_in_their_order():
    struct = encode_c(random_selector()).decode().split("typedef struct")[1].split("}")[0]
    places = [struct.index(f" {field}") for field in Rule._fields]
    assert places == sorted(places)


@pytest.mark.parametrize("prefix", ["", "2d", "a-b", "_x", "é", "a\n", "x */", None])
def test_a_prefix_must_be_an_identifier(prefix):
    with pytest.raises(ms.InputError, match="`prefix` must be a letter"):
        encode_c(random_selector(), prefix=prefix)


def test_weights_that_are_not_finite_are_refused():
    selector = exported.foreign()
    selector.ranges.res[:] = np.nan
    with pytest.raises(ms.InputError, match="ranges have biases that are not finite"):
        encode_c(selector)
    selector.network.dense.bias[1] = np.inf
    with pytest.raises(ms.InputError, match=r"mlp\.dense\.bias\[1\] must be a finite"):
        encode_c(selector)
