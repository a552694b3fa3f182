"""A discovery in two stages, `:patient`. benchmarks.transfer.recipe averages three into minidisco2.

`minidisco2.py:broad` is its first stage, and `:longer` leaves out its floor under the discount.
`:broad_constants` and `:patient_constants` evolve only constants, on as many lifetimes. `:gpu` is a
larger discovery that leaves the horizon alone, after meta-gradients have trained DiscoRL's
meta-network.

The rest are simpler recipes, for the ladder. `:shaped` and `:shaped_constants` have fewer tasks and
half the updates. `:controller` also starts without the optional terms, `:full` gives it five times
the lifetimes, and `:constants` and `:age` evolve less of it. `:network` trains the meta-network,
with `--config.init_rule` and `--config.rule.trajectory_network=True`.
"""

from ml_collections import ConfigDict

# Evolution fits these to our tasks, where a short horizon is enough. Some other games need more.
HORIZON = ("discount", "trace_decay", "correction")
_TWO_STAGES = ("patient", "patient_constants", "longer")
_BROAD = (*_TWO_STAGES, "broad", "broad_constants", "gpu")
_SHAPED = (*_BROAD, "shaped", "shaped_constants")
_VARIANTS = (*_SHAPED, "controller", "constants", "age", "network", "full")
_META_NETWORK = ("encoder*", "trajectory*", "policy*", "?_target*")


def get_config(variant: str = "patient") -> ConfigDict:
    if variant not in _VARIANTS:
        raise ValueError(f"the variant is one of {', '.join(_VARIANTS)}")
    config = _evolution()
    if variant in _SHAPED:
        _shape_steps(config)
    if variant in _BROAD:
        _broaden(config)
    if variant in _TWO_STAGES:
        config.earlier_stage = {
            "meta_steps": config.meta_steps,
            "envs": config.envs,
            "population": config.population.to_dict(),
            "evolution": {"tie_width": config.evolution.tie_width},
            "rule": {"patience": None},
        }
    if variant in (*_TWO_STAGES, "gpu"):
        _lengthen(config)
        config.rule.patience = None if variant == "longer" else 0.6
    if variant == "full":
        config.meta_steps, config.population.size = 150, 80
        config.meta_optimizer.learning_rate = 0.15
    # With fewer rows of the map, σ is larger, so that the coefficients are perturbed as much.
    elif variant.endswith("constants"):
        config.trained = ("controller/constants",)
        config.evolution.deviation, config.meta_optimizer.learning_rate = 0.45, 0.3
    elif variant == "age":
        config.trained = ("controller/constants", "controller/age")
        config.evolution.deviation, config.meta_optimizer.learning_rate = 0.33, 0.2
    elif variant == "network":
        del config.evolution, config.population
        config.update(_meta_gradient())
    elif variant == "gpu":
        _scale_up(config)
    return config.lock()


def _evolution() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.meta_steps = 120
    config.envs = ("graded/train", "motion/train", "arcade/train", "bins/train")
    config.tuned_on = ("transfer/validation",)  # The starting coefficients were.
    config.rule = {"kind": "controller"}
    # The control's agent.
    config.agent = {
        "network": {
            "image_encoder": "flat",
            "torso": (64, 64),
            "layer_norm": "all",
            "dueling": 0.2,
        },
        "learning_rate": 8e-3,
        "final_rate_share": 0.0,
        "num_envs": 8,
        "rollout_length": 32,
        "batch_size": 4,
        "fresh_share": 0.25,
        "updates_per_rollout": 8,
    }
    config.estimator = "evolution"
    config.trained = ("controller/*",)
    config.population = {
        "size": 20,
        "shares": (8, 6, 3, 3),
        "lifetimes": (8192, 16_384, 32_768, 32_768, 65_536, 131_072),
    }
    config.evolution = {"deviation": 0.2, "lateness": 3.0, "fitness_shaping": "pair_ranks"}
    # Adam would move the many weights that have no signal as far as the few that have one.
    config.meta_optimizer = {
        "per_agent": "none",
        "kind": "sgd",
        "learning_rate": 0.16,
        "final_rate_share": 0.1,
    }
    config.validation = {"envs": (), "every": 10}  # benchmarks.transfer.ladder validates.
    return config


def _shape_steps(config: ConfigDict) -> None:
    """Switches on the controller's optional terms. benchmarks/transfer/README.md says how these
    values were found.
    """
    config.tuned_on += (
        *(env.replace("/train", "/validation") for env in config.envs),
        "gymnax/Snake-misc",
        "gymnax/Catch-bsuite",
        "xminigrid/MiniGrid-Unlock",
    )
    config.rule.update(
        policy_step=2.1,
        value_step=1.05,
        shrinkage=2.5,
        whitening=33.0,
        freshness=0.5,
        reads_length=True,
        step_size=0.85,
        target_decay=0.8,
        advantage_weight=0.5,
        q_weight=0.65,
        entropy_weight=0.5,
        final_entropy_weight=0.03,
        target_pull_weight=0.65,
        negative_weight=0.95,
        advantage_floor=0.022,
        discount=0.972,
        trace_decay=0.7,
        correction=0.7,
        greed=0.2,
        optimism=0.48,
        centring=0.3,
        reward_size=0.43,
        value_cost=22.0,
        bonus=0.4,
        novelty_discount=0.92,
        novelty_cost=0.22,
    )


def _broaden(config: ConfigDict) -> None:
    """Adds tasks that need a large bonus and tasks that it harms, and keeps all below their
    ceilings.
    """
    tasks = {  # The pairs in a meta-step, and their lifetimes.
        "graded/train": (4, (6144, 8192, 16_384, 65_536)),
        "tolls/train": (2, (8192, 16_384, 32_768, 65_536)),
        "hills/train": (3, (6144, 16_384, 32_768, 65_536)),
        "motion/train": (5, (6144, 8192, 16_384, 32_768, 98_304)),
        "bins/train": (2, (4096, 8192, 32_768)),
        "arcade/train": (2, (24_576, 49_152, 98_304)),
        "quiz/train": (4, (6144, 12_288, 24_576, 98_304)),
    }
    _train_on(config, tasks)
    config.tuned_on += (  # The rest of harder.toml, which chose the updates and the seed.
        "gymnax/MountainCarContinuous-v0",
        "gymnax/CartPole-v1",
        "gymnax/Asterix-MinAtar",
        "gymnax/PointRobot-misc",
        "gymnax/MetaMaze-misc",
        "jumanji/Knapsack-v1",
    )
    config.agent.updates_per_rollout = 16
    config.rule.update(bonus=0.8, wide=("bonus",))
    # A small gap on a steady task then counts as much as a large one on a task of luck.
    config.evolution.update(tie_width=0.05, lateness=5.0)
    config.meta_optimizer.final_rate_share = 0.05


def _lengthen(config: ConfigDict) -> None:
    """Goes on with longer lifetimes, and with tasks where a short horizon is ruinous."""
    tasks = {
        "graded/train": (3, (8192, 24_576, 65_536)),
        "tolls/train": (2, (16_384, 32_768, 65_536)),
        "hills/train": (2, (16_384, 32_768, 65_536)),
        "motion/train": (4, (12_288, 32_768, 65_536, 131_072)),
        "race/train": (4, (16_384, 32_768, 65_536)),
        "juggle/train": (2, (24_576, 49_152, 98_304)),
        "bins/train": (1, (12_288, 32_768, 65_536)),
        "arcade/train": (1, (49_152, 98_304)),
        "quiz/train": (3, (12_288, 32_768, 131_072)),
    }
    _train_on(config, tasks)
    config.meta_steps = 70
    # By signs alone, many small gains from a short horizon would outvote its few large losses.
    config.evolution.tie_width = 0.12


def _train_on(config: ConfigDict, tasks: dict[str, tuple[int, tuple[int, ...]]]) -> None:
    shares, lifetimes = zip(*tasks.values(), strict=True)
    config.envs = tuple(tasks)
    del config.population
    config.population = {"size": sum(shares), "shares": shares, "env_lifetimes": lifetimes}


def _meta_gradient() -> dict[str, object]:
    return {
        "meta_steps": 240,
        "estimator": "meta_gradient",
        "trained": _META_NETWORK,
        "rule": {"trajectory_network": True},
        "population": {"size": 8, "shares": (3, 3, 1, 1), "lifetimes": (8192, 16_384, 32_768)},
        "meta_gradient": {"rollouts": 1, "entropy_cost": 0.03, "critic": {"image_encoder": "flat"}},
        "meta_optimizer": {"per_agent": "unit_norm", "kind": "adam", "learning_rate": 2e-3},
    }


def _scale_up(config: ConfigDict) -> None:
    """A million lifetimes of up to four times the length, after the meta-network has been trained
    at the starting coefficients.
    """
    population = config.population
    config.earlier_stage = _meta_gradient() | {"meta_steps": 5000}
    config.earlier_stage.population = {"size": 12 * population.size, "lockstep": False}
    config.earlier_stage.evolution = {  # Back to the defaults, as that stage evolves nothing.
        "deviation": 0.03,
        "lateness": 1.0,
        "fitness_shaping": "none",
        "tie_width": 0.15,
    }
    config.rule.update({"trajectory_network": True, "hidden_size": 16, "constant": HORIZON})
    config.meta_steps = 500
    population.size *= 46
    population.lockstep = True
    population.env_lifetimes = tuple((*x, 4 * max(x)) for x in population.env_lifetimes)
    config.meta_optimizer.learning_rate = 0.5
    config.validation = {"envs": ("transfer/validation",), "every": 100, "seeds": 16}
