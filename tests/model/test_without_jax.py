import pickle

import exported
from samples import random_selector, with_ranges

import mlp_select as ms

PROGRAM = """
import pickle, sys
finders = list(sys.meta_path)
import mlp_select as ms

folder, ranged, pickled, named = sys.argv[1:]
selector = ms.load(ranged)
print(ms.load(folder).select(64, 64, 64))
name = selector.select(30000, 64, 64)
assert pickle.load(open(pickled, "rb")).select(30000, 64, 64) == name
assert selector.name(selector.in_numpy.top_k([[30000, 64, 1, 64]], 1)[0, 0]) == name
problem = {"batch": 1, "dtype": "float16", "seq len */ int": 2, "causal": True, "k": 3}
assert ms.load(named).ranking(**problem)[0] == ms.load(named).select(**problem)
assert not {"jax", "pydantic"} & set(sys.modules)
assert sys.meta_path == finders

import jax

assert len(jax.tree.leaves(selector)) == 12
size = jax.numpy.array([30000, 64, 1, 64])
assert selector.name(jax.jit(lambda x, size: x.pick(size))(selector, size)) == name
gradient = jax.jit(jax.grad(lambda x: x.logits(size)[0]))(selector)
assert gradient.ranges.res[0].any() and not gradient.ranges.res[1].any()
"""


def test_select_needs_no_jax_and_a_later_import_still_finds_a_pytree(
    python, tuned, folder, tmp_path
):
    ranged = with_ranges(random_selector(6))
    ranged.pick([1, 1, 1, 1])
    ms.save(ranged, tmp_path / "ranged")
    (tmp_path / "pickled").write_bytes(pickle.dumps(ranged))
    ms.save(exported.named(), tmp_path / "named")
    paths = (tmp_path / name for name in ("ranged", "pickled", "named"))
    printed = python("-c", PROGRAM, folder, *paths).out
    assert printed.strip() == tuned.name(tuned.pick([64, 64, 1, 64]))
