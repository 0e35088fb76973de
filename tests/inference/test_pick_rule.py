from itertools import permutations, product

import numpy as np
import reference

from mlp_select.inference.pick_rule import pick_one


def test_the_closed_form_equals_the_runtimes_swaps_in_every_case_of_five_kernels():
    order = np.array([3, 0, 4, 1, 2])
    for scores, accepts in product(permutations(range(5)), product((False, True), repeat=5)):
        logits, accepted = np.array(scores), np.array(accepts)
        position = reference.pick(logits[order], accepted[order])
        assert pick_one(logits, order, accepted.item) == (order[position] if position >= 0 else -1)
