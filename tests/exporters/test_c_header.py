import shutil
import subprocess

import exported
import numpy as np
import pytest
from samples import random_selector

import mlp_select as ms
from mlp_select.exporters.c_header import encode_c
from mlp_select.problems.predicates import Rule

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


RANKING = """
#include <stdio.h>
#include "selector.h"
int main(void) {
    int64_t x[WIDTH];
    int i, count, ranked[MOST];
    while (fread(x, sizeof x, 1, stdin) == 1) {
        printf("%d", mlp_select_pick(ARGUMENTS));
        count = mlp_select_rank(x, ranked, MOST);
        for (i = 0; i < MOST; i++)
            printf(" %d", i < count ? ranked[i] : -1);
        printf("\\n");
    }
    return mlp_select_rank(x, NULL, 0);
}
"""


@pytest.mark.parametrize(
    ("name", "most", "language"), [("named", 3, "c"), ("named", 9, "c++"), ("foreign", 3, "c++")]
)
def test_the_pick_and_the_ranking_are_those_of_the_selector(tmp_path, name, most, language):
    selector = getattr(exported, name)()
    valid = exported.problems() if name == "named" else exported.sizes()
    invalid = exported.INVALID_PROBLEMS if name == "named" else exported.INVALID
    (tmp_path / "selector.h").write_bytes(encode_c(selector))
    arguments = ", ".join(f"x[{i}]" for i in range(valid.shape[1]))
    source = f"#define WIDTH {valid.shape[1]}\n#define MOST {most}\n#define ARGUMENTS {arguments}"
    built = compile_c(tmp_path, source + RANKING, COMPILERS[language])
    assert (built.returncode, built.stderr) == (0, "")

    given = np.vstack([invalid, valid]).tobytes()
    ran = subprocess.run(tmp_path / "main", input=given, capture_output=True, check=True)
    refused, answers = np.split(np.loadtxt(ran.stdout.splitlines(), int), [len(invalid)])
    assert (refused == -1).all()
    exported.assert_same_picks(selector, valid, answers[:, 0])
    expected = np.asarray(selector.top_k(valid, most))
    expected = np.pad(expected, ((0, 0), (0, most - expected.shape[1])), constant_values=-1)
    assert (answers[:, 1:] == expected).all(axis=1).mean() > 0.99  # The rest are near-ties.


def test_dimensions_and_categories_stay_text_and_are_found_by_name(tmp_path):
    (tmp_path / "selector.h").write_bytes(encode_c(exported.named(), prefix="s"))
    source = """
    #include <stdio.h>
    #include "selector.h"
    int main(int count, char **words) {
        int i;
        for (i = 1; i < count; i += 2)
            printf("%d|", s_category(words[i], words[i + 1]));
        return printf("%s", s_dimensions[2]) < 0;
    }
    """
    built = compile_c(tmp_path, source)
    assert (built.returncode, built.stderr) == (0, "")
    odd = exported.SPACE.dimensions[1].categories[2]
    words = ["dtype", odd, "causal", "True", "dtype", "True", "k", "float16", "other", "float16"]
    ran = subprocess.run([tmp_path / "main", *words], capture_output=True, text=True, check=True)
    assert ran.stdout == "2|1|-1|-1|-1|seq len */ int"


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
    struct = encode_c(random_selector()).decode().split("typedef struct")[2].split("}")[0]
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
    selector = exported.foreign()
    selector.network.dense.bias[1] = np.inf
    with pytest.raises(ms.InputError, match=r"dense\.bias must hold finite"):
        encode_c(selector)
