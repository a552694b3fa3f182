"""What a discovery would cost, found by compiling its meta-step without running it."""

import json
import statistics

import jax

from disco._src.meta.machine.launches import serial_launches
from disco._src.meta.run.config import MetaTrainConfig
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.meta.settings import lifetimes_by_env
from disco._src.runtime.gpu import costs
from disco._src.runtime.limits import device_memory


def describe_run(run: DiscoveryRun) -> str:
    """The config, a table for each stage, and what the tables leave out."""
    config = run.config
    tables = [costs.table(_rows(stage)) for stage in run.stages]
    if len(tables) > 1:
        tables = [f"Stage {number}\n{table}" for number, table in enumerate(tables, 1)]
    note = (
        "FLOPs are those of matrix products and convolutions. A loop of unknown length counts "
        "once, and a branch by its longest arm. But launches are the busiest device's, with the "
        "lifetimes of a mean meta-step. Validation on fresh agents is not counted."
    )
    if config.averaging.seeds:
        note += f" averaging.seeds runs {config.averaging.seeds} such discoveries in turn."
    return "\n\n".join([json.dumps(config.model_dump(), indent=2), *tables, note])


def _rows(run: DiscoveryRun) -> list[costs.Row]:
    config, state = run.config, run.discovery.state_shapes()
    cost = run.discovery.step_cost()
    if cost.launches is not None:
        kernels = serial_launches(run.discovery.layout, cost.launches)
        cost = cost._replace(launches=cost.launches._replace(kernels=kernels))
    size, meta_steps = config.population.size, config.meta_steps
    training, steps = (size * count for count in _steps_of_a_member(config))
    slots, devices = run.discovery.layout.num_computed, run.discovery.devices
    counts = (x.agent.learner.params.vector.shape[-1] for x in run.discovery.member_shapes)
    per_agent = zip(run.envs, counts, strict=True)
    return [
        costs.devices_row(devices.count),
        ("agents", f"{size:,}" + (f", padded to {slots:,}" if slots > size else "")),
        ("meta-parameters", f"{sum(x.size for x in jax.tree.leaves(state.rule_params)):,}"),
        *((f"parameters of an agent on {name}", f"{count:,}") for name, count in per_agent),
        ("environment steps of a meta-step", f"{steps:,}, of which {training:,} are learned from"),
        (f"environment steps of all {meta_steps:,}", f"{steps * meta_steps:,}"),
        ("FLOPs of a meta-step", f"{cost.flops:.3g}"),
        (f"FLOPs of all {meta_steps:,}", f"{cost.flops * meta_steps:.3g}"),
        *costs.launch_rows(cost, " in a meta-step"),
        ("memory of the state, per device", costs.megabytes(cost.output_bytes)),
        ("temporary memory, per device", costs.megabytes(cost.temporary_bytes)),
        ("fits", costs.fits(cost, device_memory(devices.local_count))),
        ("a checkpoint, before compression", costs.megabytes(run.discovery.checkpoint_bytes)),
    ]


def _steps_of_a_member(config: MetaTrainConfig) -> tuple[int, int]:
    """In one meta-step: those that the rule learns from, and all."""
    gradient, per_rollout = config.meta_gradient, config.agent.steps_per_rollout
    if config.estimator == "evolution":
        shares = config.population.shares or None
        lifetimes = lifetimes_by_env(config.population, len(shares or [1]))
        mean_lifetime = round(statistics.fmean(map(statistics.harmonic_mean, lifetimes), shares))
        trained = (config.evolution.rollouts or 0) * per_rollout or mean_lifetime
        learned, other = 2 * trained, 0
    else:
        learned = trained = (gradient.rollouts + (gradient.bootstrap_rollouts or 0)) * per_rollout
        other = gradient.validation_trajectories * gradient.validation_length
    return learned, learned + other + trained * (config.curriculum.baseline is not None)
