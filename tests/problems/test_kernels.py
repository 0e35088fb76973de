import pickle
from dataclasses import replace

from mlp_select import Kernel
from mlp_select.problems.kernel import match, without_indices


def test_settings_are_typed_however_they_are_given():
    expected = {"BLOCK_M": 64, "even": True, "layout": "row", "scale": 0.5}
    text = "layout=row,BLOCK_M=64,scale=0.5,even=True"
    kernels = [
        Kernel(settings=expected),
        Kernel(text),
        Kernel(text.replace("=", ": ").replace(",", ", ")),
    ]
    for kernel in (*kernels, pickle.loads(pickle.dumps(kernels[0]))):
        assert kernel.settings == expected and kernel.settings["even"] is True
        assert kernel.key == kernels[0].key and kernel.shape.tile_m == 64


def test_a_kernel_does_not_share_its_settings_with_the_caller():
    settings = {"a": 1}
    kernel = Kernel("k", settings=settings)
    settings["a"] = 2
    assert kernel.settings == {"a": 1} == replace(kernel, index=3).settings


def test_different_kernels_have_different_keys():
    kernels = [
        Kernel("algo7#splitK=1", index=7, launch="splitK=1"),
        Kernel("algo7#splitK=8", index=7, launch="splitK=8"),
        Kernel("algo7", index=7),
        Kernel("algo7", index=8),
        Kernel("other", index=7),
        Kernel("a"),
        Kernel("a#2"),
        Kernel("a", settings={"x": 1}),
        Kernel("x=1 x=2"),
        Kernel("x=3 x=2"),
    ]
    assert len({kernel.key for kernel in kernels}) == len(kernels)
    assert match(kernels, kernels[::-1]).tolist() == list(range(len(kernels)))[::-1]


def test_an_index_alone_matches_nothing():
    old = [Kernel("a", index=1), Kernel("b", index=2), Kernel("solution 3", index=3)]
    new = [Kernel("b", index=1), Kernel("c", index=2), Kernel("solution 3", index=3)]
    assert match(without_indices(old, "aaaa"), new).tolist() == [-1, 0, -1]


def test_settings_find_a_kernel_that_has_no_other_name_or_was_renamed():
    named = [Kernel("mm_1", settings={"tile": 32}), Kernel("mm_2", settings={"tile": 64})]
    assert match([Kernel("TILE=64")], named).tolist() == [1]
    renamed = [Kernel("mm_1", settings={"tile": 64})]
    assert match(renamed, named).tolist() == [-1]
    assert match(renamed, named, renamed=True).tolist() == [1]
