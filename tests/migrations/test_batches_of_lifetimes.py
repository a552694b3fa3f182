"""0.2.0 saved a batch of lifetimes as one file. The one here is its own, of seeds 0 to 3 of 16."""

import shutil
from pathlib import Path

import numpy as np

import disco
from disco._src.evaluation.lifetimes import training

SAVED = Path(__file__).with_name("batch_of_0_2_0")
CONFIG = {"agent": {"network": {"torso": ()}, "num_envs": 2, "rollout_length": 4}, "episodes": 10}


def test_each_lifetime_of_an_old_batch_goes_on_from_its_own_state(tmp_path, monkeypatch):
    shutil.copytree(SAVED, tmp_path / "lifetimes")
    old = dict(np.load(next(SAVED.iterdir())))
    [weights] = [x for name, x in old.items() if name.startswith("state/learner/params/vector")]
    first, advance = {}, training.Training.advance

    def watched(self, shared, specs, states, span, *rest):
        for key, own in zip(specs.init_key, states.learner.params.vector, strict=True):
            first.setdefault(str(key), (span.start, np.asarray(own).tobytes()))
        return advance(self, shared, specs, states, span, *rest)

    monkeypatch.setattr(training.Training, "advance", watched)
    options = {"steps": 80_000, "seeds": 4, "config": CONFIG, "writers": ()}
    records = disco.evaluate("actor_critic", "catch/3x3", workdir=tmp_path, **options).records

    assert sorted(first.values()) == sorted((2500, x.tobytes()) for x in weights.reshape(4, -1))
    returns = old["curves/episodes/total_return"] / old["curves/episodes/number"]
    np.testing.assert_allclose([x["curve_returns"][:5] for x in records], returns[..., 0].T)
    assert not (tmp_path / "lifetimes").exists()
