from itertools import permutations, product

import numpy as np
import reference

from mlp_select.model.pick import pick_positions


def test_the_closed_form_equals_the_runtimes_swaps_in_every_case_of_five_kernels():
    order = np.array([3, 0, 4, 1, 2])
    cases = list(product(permutations(range(5)), product((False, True), repeat=5)))
    logits, accepts = map(np.array, zip(*cases, strict=True))
    places = map(reference.pick, logits[:, order], accepts[:, order])
    expected = [order[place] if place >= 0 else -1 for place in places]
    assert pick_positions(logits, accepts, order)[:, 0].tolist() == expected
