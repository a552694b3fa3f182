"""Converters to and from other libraries' layouts: worked examples, round trips and refusals."""

import dataclasses

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from builders import assert_identical, play, randomized, spell
from games import Counter

from disco import Convention, InputError, LoggedSteps, from_convention, to_convention

TIMINGS = ["after_action", "with_observation"]
any_timing = pytest.mark.parametrize("timing", TIMINGS)


def column(*values):
    return np.array(values)[:, None]


def steps_of(observation, reward, terminated, truncated=None, **more):
    length = len(observation) - 1
    fields = {
        "observation": column(*observation),
        "action": np.ones((length, 1), int),
        "reward": column(*reward),
        "terminated": column(*terminated),
        "truncated": column(*(truncated or [0] * len(terminated))),
        "behaviour_logits": np.zeros((length, 1, 2)),
        "starts_episode": True,
    }
    return LoggedSteps(**fields | more)


def transitions(batch):
    """(observation, reward, terminated) of each real step."""
    rows = zip(batch.observation, batch.reward, batch.terminated, batch.valid, strict=False)
    return [(o.item(), r.item(), bool(ended.item())) for o, r, ended, valid in rows if valid]


# One episode sees 0 and 1, earns 10 and 20, and ends in 2. The next sees 5 and earns 30.
WRITTEN_OUT = {
    Convention("after_action", "dropped"): steps_of([0, 1, 5, 6], [10, 20, 30], [0, 1, 0]),
    Convention("with_observation", "dropped"): steps_of(
        [0, 1, 5, 6], [0, 10, 20, 30], [0, 0, 1, 0]
    ),
    Convention("after_action", "kept"): steps_of([0, 1, 2, 5, 6], [10, 20, 0, 30], [0, 1, 0, 0]),
    Convention("with_observation", "kept"): steps_of(
        [0, 1, 2, 5, 6], [0, 10, 20, 0, 30], [0, 0, 1, 0, 0]
    ),
}


@pytest.mark.parametrize("convention", WRITTEN_OUT, ids=str)
def test_every_convention_tells_the_same_story(convention):
    batch = from_convention(WRITTEN_OUT[convention], convention)
    assert transitions(batch) == [(0, 10, False), (1, 20, True), (5, 30, False)]
    assert batch.observation[batch.first].tolist() == [0, 5]


@pytest.mark.parametrize("convention", WRITTEN_OUT, ids=str)
def test_one_rollout_is_written_out_in_every_convention(convention):
    kept = Convention("after_action", "kept")
    steps = to_convention(from_convention(WRITTEN_OUT[kept], kept), convention)
    for field in ("observation", "reward", "terminated", "truncated"):
        expected = getattr(WRITTEN_OUT[convention], field)
        np.testing.assert_array_equal(getattr(steps, field), expected, field)


@st.composite
def rollouts(draw, endings):
    """Windows cut from anywhere in a stream of episodes, with images and masks."""
    length, size = draw(st.integers(1, 8)), draw(st.integers(1, 3))
    stream = st.lists(st.sampled_from([".", *endings]), min_size=length + 2, max_size=length + 2)
    whole = spell(*("".join(draw(stream))[: length + 2] for _ in range(size)), num_actions=3)
    start = draw(st.integers(0, 1))
    window = jax.tree.map(lambda x: x[start : start + len(x) - 2], whole)
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    mask = (rng.random((length + 1, size, 3)) < 0.7) | [True, False, False]
    batch = randomized(window, rng, draw(st.sampled_from([None, mask])))
    return dataclasses.replace(
        batch,
        observation={"image": rng.integers(256, size=(length + 1, size, 2, 2), dtype=np.uint8)},
        # A filler's contents mean nothing, and come back as zeros.
        action=batch.action * batch.valid,
        reward=batch.reward * batch.valid,
        behaviour_logits=batch.behaviour_logits * batch.valid[..., None],
    )


@any_timing
@hypothesis.given(rollouts(["T_", "C_"]))
def test_round_trip_with_final_observations_kept(timing, batch):
    convention = Convention(timing, "kept")
    assert_identical(from_convention(to_convention(batch, convention), convention), batch)


@any_timing
@hypothesis.given(rollouts(["T"]))
def test_round_trip_with_final_observations_dropped(timing, batch):
    convention = Convention(timing, "dropped")
    assert_identical(from_convention(to_convention(batch, convention), convention), batch)


@any_timing
@hypothesis.given(st.lists(st.sampled_from([".", "T", "T_", "T__"]), min_size=1, max_size=6))
def test_dropping_fillers_keeps_every_real_transition(timing, parts):
    batch = randomized(spell("".join(parts)), np.random.default_rng(0))
    batch = dataclasses.replace(batch, observation=column(*range(len(batch.first))))
    convention = Convention(timing, "dropped")
    back = from_convention(to_convention(batch, convention), convention)
    assert back.valid.all()
    assert transitions(back) == transitions(batch)
    assert back.observation[back.first].tolist() == batch.observation[batch.first].tolist()


@any_timing
def test_what_the_collector_makes_converts(timing):
    batch, convention = play(Counter(truncate_at=2), 5)[1], Convention(timing, "kept")
    back = from_convention(to_convention(batch, convention), convention)
    assert transitions(back) == transitions(batch)
    np.testing.assert_array_equal(back.truncated, batch.truncated)


def test_a_dm_env_window_may_open_on_a_last_step():
    steps = steps_of([2, 5, 6], [20, 0, 30], [1, 0, 0], starts_episode=False)
    batch = from_convention(steps, Convention("with_observation", "kept"))
    assert transitions(batch) == [(5, 30, False)]


@pytest.mark.parametrize(
    ("trajectories", "final_observation", "message"),
    [
        ([".C_."], "dropped", "step 1 of trajectory 0: a truncation cannot drop"),
        (["....", "..T."], "kept", "step 2 of trajectory 1: .* was never stored"),
        (["T__."], "kept", "padding has no place"),
        (["T_..", "...."], "dropped", "3 to 4 steps; convert them one at a time"),
    ],
)
def test_what_a_convention_cannot_express_is_refused(trajectories, final_observation, message):
    with pytest.raises(InputError, match=message):
        to_convention(spell(*trajectories), Convention("after_action", final_observation))


@pytest.mark.parametrize(
    ("steps", "final_observation", "message"),
    [
        (steps_of([0, 1, 5], [1, 1], [0, 0], [0, 1]), "dropped", "needs its final observation"),
        (steps_of([0, 5, 9], [1, 1], [1, 1]), "kept", "a dummy step ends an episode"),
        (steps_of([0, 1], [0, 1], [0, 0]), "kept", r"reward has the shape \(2, 1\)"),
        (steps_of([0, 1], [1], [0], action=column(0.5)), "kept", "actions are continuous"),
    ],
)
def test_steps_that_do_not_fit_their_convention_are_refused(steps, final_observation, message):
    with pytest.raises(InputError, match=message):
        from_convention(steps, Convention("after_action", final_observation))


def test_a_misspelt_convention_is_named():
    with pytest.raises(InputError, match="'keep'; did you mean 'kept'"):
        Convention("after_action", "keep")
