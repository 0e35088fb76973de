"""The learning rate over time: a warm-up, a level stretch, and a linear decay to 0."""

from collections.abc import Sequence

import numpy as np

ROUND = 100  # The loss is checked and progress is reported after this many steps.

# These were chosen on the A100 and the simulated tables.
_LEVEL_SHARE = 1 / 3  # Share of the steps that come before the decay.
_WARM_UP_STEPS = 50
_LEAST_LEVEL_ROUNDS = 4
_SETTLED = 0.001  # The loss has settled if the later half of the rounds gained less than this.
# A large loss may only be pausing, so the rate stays level one round for each this much of it.
_LOSS_FOR_A_ROUND = 0.001


def rates(steps: np.ndarray, total: int) -> np.ndarray:
    """Return the share of the peak learning rate at each of `steps`."""
    warm_up = (steps + 1) / min(_WARM_UP_STEPS, total * _LEVEL_SHARE)
    return np.minimum(warm_up, (1 - steps / total) / (1 - _LEVEL_SHARE)).clip(0, 1)


def progress_at(steps: np.ndarray, total: int) -> np.ndarray:
    """Return the progress that the loss is given, which a cut in `total` does not jolt."""
    level = total * _LEVEL_SHARE
    rising = (steps / min(_LEAST_LEVEL_ROUNDS * ROUND, level)).clip(max=1) * _LEVEL_SHARE
    return np.where(steps < level, rising, steps / total).clip(max=1)


def shortened(total: int, lost: Sequence[float]) -> int:
    """Return the total number of steps, cut so that the decay starts now if the loss has settled.

    `lost` is the efficiency that the picks lost in each round so far.
    """
    rounds = len(lost)
    if rounds < _LEAST_LEVEL_ROUNDS or rounds * ROUND >= total * _LEVEL_SHARE:
        return total
    span = max(rounds // 4, 1)
    halfway, now = np.mean(lost[: rounds // 2 + 1][-span:]), np.mean(lost[-span:])
    has_settled = halfway - now < _SETTLED and now < rounds * _LOSS_FOR_A_ROUND
    return round(rounds * ROUND / _LEVEL_SHARE) if has_settled else total
