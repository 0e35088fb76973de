import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import mlp_select as ms
from mlp_select.problems.space import GEMM

FRAME = pd.DataFrame(
    {"Seq": [512, 0], "dtype": ["fp16", "bf16"], "causal": [True, False], "time": [1.5, 2.5]}
)
SPACE = ms.Space.of(["seq", "dtype", "causal"], FRAME)
ENCODED = [[512, 1, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    "problems",
    [
        FRAME,
        pa.Table.from_pandas(FRAME),
        FRAME.to_dict("list"),
        FRAME.to_dict("records"),
        [(512, "fp16", True), (0, "bf16", False)],
        [["512", " FP16", "TRUE"], [0.0, "bf16", "false"]],
        np.array(ENCODED),
    ],
)
def test_every_way_to_give_problems_is_encoded_alike(problems):
    encoded = SPACE.encode(problems)
    assert encoded.tolist() == ENCODED and encoded.dtype == np.int32


def test_decoding_gives_the_values_back():
    assert SPACE.decode(ENCODED[0]) == (512, "fp16", True)
    assert SPACE.decode(ENCODED[1])[2] is False
    assert SPACE.label(ENCODED[1]) == "seq=0,dtype=bf16,causal=False"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "fp8"}, "'dtype' must be one of 'bf16', 'fp16', found 'fp8'"),
        ({"seq": 1.5}, "'seq' must be a whole number from 0 to 2147483647, found 1.5"),
        ({"seq": -1}, "'seq' must be a whole number"),
        ({"seq": 2**31}, "'seq' must be a whole number"),
        ({"seq": True}, "'seq' must be a whole number"),
        ({"seq": float("nan")}, "'seq' must be a whole number"),
        ({"seq": None}, "'seq' must be a whole number"),
        ({"heads": 8}, "no dimension 'heads'; the dimensions are seq, dtype, causal"),
    ],
)
def test_a_bad_value_is_named_with_what_is_allowed(change, message):
    with pytest.raises(ms.InputError, match=message):
        SPACE.row({"seq": 1, "dtype": "fp16", "causal": True} | change)


def test_a_misspelt_dimension_is_named():
    with pytest.raises(ms.InputError, match="'seq' is missing, but there is 'sqe'"):
        SPACE.encode(FRAME.rename(columns={"Seq": "sqe"}))


def test_encoded_rows_are_checked():
    rows = np.array([[1, 1, 1], [1, 2, 1], [-1, 0, 0]])
    assert SPACE.is_valid(rows).tolist() == [True, False, False]
    with pytest.raises(ms.InputError, match="'dtype' must be the position of one of"):
        SPACE.checked(rows[:2])


def test_too_many_dimensions_are_refused():
    with pytest.raises(ms.InputError, match="more than 32 dimensions"):
        ms.Space.of([f"d{i}" for i in range(33)], [range(33)])


def test_tensile_space_takes_a_table_without_a_batch():
    assert GEMM.encode(pd.DataFrame({"K": [3], "M": [1], "N": [2]})).tolist() == [[1, 2, 1, 3]]


def test_tables_with_other_categories_and_column_orders_join():
    first = ms.Benchmarks(ENCODED, [[1], [2]], ["a"], space=SPACE)
    problems = [("fp32", False, 7), ("fp16", True, 512)]
    other = ms.Space.of(["dtype", "causal", "seq"], problems)
    joined = first.join(ms.Benchmarks(other.encode(problems), [[3], [4]], ["b"], space=other))
    speeds = dict(zip(map(joined.space.decode, joined.sizes), joined.best.tolist(), strict=True))
    assert speeds == {(512, "fp16", True): 4, (0, "bf16", False): 2, (7, "fp32", False): 3}
    with pytest.raises(ms.InputError, match="are not those of"):
        first.join(ms.simulate(3, 2))
