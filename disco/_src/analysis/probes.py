"""What an agent's predictions encode: how well a line through them foretells the future."""

import numpy as np
import scipy

from disco._src.core.types import Rollout

HORIZONS = (1, 5, 20)
_RIDGE = 1e-2  # For each sample, on standardised features.
_MIN_SAMPLES = 20


def futures(rollout: Rollout, entropy: np.ndarray) -> dict[str, np.ndarray]:
    """[T, B] each, from the policy's `entropy` [T, B]. NaN where the future is not known.

    For each horizon h: the episode's rewards over h steps, and its policy's entropy after them.
    """
    reward, continues = np.asarray(rollout.reward, np.float64), np.asarray(rollout.continues)
    at_the_end = np.where(rollout.terminated, 0, np.nan)

    def one_step_on(x: np.ndarray) -> np.ndarray:
        return np.concatenate([x[1:], np.full_like(x[:1], np.nan)])

    rewards, entropies = [reward], [np.where(continues, one_step_on(entropy), np.nan)]
    for _ in range(max(HORIZONS) - 1):
        rewards.append(reward + np.where(continues, one_step_on(rewards[-1]), at_the_end))
        entropies.append(np.where(continues, one_step_on(entropies[-1]), np.nan))
    return {
        f"{name} {horizon}": np.where(rollout.valid, series[horizon - 1], np.nan)
        for name, series in (("reward", rewards), ("entropy", entropies))
        for horizon in HORIZONS
    }


def probe(head: np.ndarray, future: np.ndarray) -> float | None:
    """R² of a ridge regression of `future` [T, B] on `head` [T, B, ...], on unseen trajectories.

    A head that is a vector is taken for logits. None if the future is too seldom known, or fixed.
    """
    x = head.reshape(*future.shape, -1).astype(np.float64)
    x = scipy.special.softmax(x, axis=-1) if x.shape[-1] > 1 else x
    known, even = ~np.isnan(future), np.arange(future.shape[1]) % 2 == 0
    (x, y), (new_x, new_y) = ((x[part], future[part]) for part in (known & even, known & ~even))
    if min(len(y), len(new_y)) < _MIN_SAMPLES or new_y.std() < 1e-6 * (1 + abs(new_y.mean())):
        return None
    x, new_x = ((part - x.mean(axis=0)) / (x.std(axis=0) + 1e-12) for part in (x, new_x))
    weights = np.linalg.solve(x.T @ x + _RIDGE * len(x) * np.eye(x.shape[1]), x.T @ (y - y.mean()))
    return float(1 - np.mean((new_y - y.mean() - new_x @ weights) ** 2) / new_y.var())
