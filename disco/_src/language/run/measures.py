"""What is logged of a batch of episodes, and recorded of a test."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from disco._src.language.episodes import Episode
from disco._src.language.tasks.base import Task


def by_family(tasks: Sequence[Task], episodes: Sequence[Episode]) -> dict[str, list[Episode]]:
    """Each task has as many episodes, in a row."""
    found: dict[str, list[Episode]] = {}
    for number, episode in enumerate(episodes):
        found.setdefault(tasks[number * len(tasks) // len(episodes)].family, []).append(episode)
    return found


def of_batch(
    tasks: Sequence[Task], episodes: Sequence[Episode], updates: Sequence[Mapping[str, float]]
) -> dict[str, float]:
    """A mean of nothing is left out."""
    size = len(episodes) // len(tasks)
    groups = [episodes[start : start + size] for start in range(0, len(episodes), size)]
    log_probs = np.array([x.log_probs for episode in episodes for x in episode.choices])
    values: dict[str, Any] = {name: [x[name] for x in updates] for x in updates[:1] for name in x}
    values |= {
        "reward": [episode.reward for episode in episodes],
        "tied_groups": [len({x.reward for x in group} - {None}) <= 1 for group in groups],
        "entropy": np.sum(-np.exp(log_probs) * log_probs, axis=1),
        "spoken_tokens": [len(episode.choices) for episode in episodes],
        "cut_episodes": [episode.is_cut for episode in episodes],
        "cut_replies": [episode.has_cut_reply for episode in episodes],
        "left_out_episodes": [episode.reward is None for episode in episodes],
        "failed_rewards": [bool(episode.score.fault) for episode in episodes],
    }
    for family, its in by_family(tasks, episodes).items():
        values[f"reward/{family}"] = [episode.reward for episode in its]
    for name, given in _parts(episodes).items():
        values[f"rewards/{name}"] = given
        if None in given:
            values[f"unscored/{name}"] = [x is None for x in given]
    return _means(values)


def of_test(episodes: Sequence[Episode], is_bounded: bool) -> dict[str, Any]:
    """`is_bounded` if the rewards lie between 0 and 1, where 1 is a success."""
    rewards = [episode.reward for episode in episodes]
    score = _means({"score": rewards})["score"]
    record = {
        "score": score,
        "normalized_score": score if is_bounded else None,
        "episodes": len(episodes),
        "cut_episodes": sum(episode.is_cut for episode in episodes),
        "left_out_episodes": rewards.count(None),
        "rewards": _means(_parts(episodes)),
    }
    return record | ({"success": rewards.count(1) / len(rewards)} if is_bounded else {})


def _parts(episodes: Sequence[Episode]) -> dict[str, list[float | None]]:
    names = dict.fromkeys(name for episode in episodes for name in episode.score.parts)
    return {name: [episode.score.parts.get(name) for episode in episodes] for name in names}


def _means(values: Mapping[str, Iterable[float | None]]) -> dict[str, float]:
    known = {name: [x for x in its if x is not None] for name, its in values.items()}
    return {name: float(np.mean(its)) for name, its in known.items() if its}
