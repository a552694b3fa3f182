"""Films one episode of a saved agent, through the environment's own renderer."""

import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from disco._src.agents import rollout
from disco._src.agents.rollout import ActorState
from disco._src.core import trees
from disco._src.core.errors import InputError, describe
from disco._src.core.imports import import_extra
from disco._src.core.types import Array, Tree
from disco._src.envs.base import AnyEnvironment, Environment
from disco._src.envs.host import HostEnvironment, handle_with
from disco._src.evaluation.playback.agent_file import StoredAgent
from disco._src.runtime.compilation import Compiled
from disco._src.storage import files


def film(
    env: AnyEnvironment, task: Tree, agent: StoredAgent, seed: int, max_steps: int
) -> Iterator[np.ndarray]:
    """A frame [H, W, 3] uint8 after each step of one episode."""
    # Or pygame looks for speakers and a screen.
    for driver in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER"):
        os.environ.setdefault(driver, "dummy")
    key, group = jax.random.key(seed), 1 if isinstance(env, Environment) else None

    def start(task: Tree) -> ActorState:
        handle = handle_with(env, agent.statistics)
        return rollout.start(env, task, 1, key, agent.initial_memory(1), group, handle)

    def advance(task: Tree, actor: ActorState, time: Array) -> tuple[ActorState, Array]:
        step_key, greedy = jax.random.fold_in(key, time), agent.design.greedy
        actor, step, _ = rollout.collect(
            env, task, agent.policy, actor, 1, step_key, greedy=greedy, group_size=group
        )
        return actor, step.continues.all()

    actor, step = Compiled(start, "the video")(task), Compiled(advance, "the video")
    try:
        for time in range(max_steps):
            actor, continues = jax.device_get(step(task, actor, np.int32(time)))
            env.raise_if_failed()
            # After a termination, a host environment has opened its next episode.
            if continues or group or actor.final or not time:
                yield _frame(env, task, actor.env_state)
            if not continues:
                return
    finally:
        rollout.stop(env, actor)


def _frame(env: AnyEnvironment, task: Tree, state: Tree) -> np.ndarray:
    try:
        if isinstance(env, Environment):
            frame = env.render(task, trees.index(state[0], 0))
        else:
            assert isinstance(env, HostEnvironment)
            frame = env.running[state.handle.tobytes()].render()
    except Exception as error:
        raise InputError(f"the environment's renderer failed: {describe(error)}") from error
    if frame is None:
        raise InputError("the environment has no renderer; --save_traces records it for `view`")
    if (frame := np.asarray(frame)).shape[2:] != (3,) or frame.dtype != np.uint8:
        raise InputError(f"a frame must be [H, W, 3] uint8, not {frame.shape} {frame.dtype}")
    return frame


def save(path: Path, frames: Iterator[np.ndarray], per_second: float) -> int:
    """Streams `frames` into a new file, and gives their number."""
    if (suffix := path.suffix.lower()) not in (".mp4", ".gif"):
        raise InputError(f"a video's name ends in .mp4 or .gif, unlike {path}")
    if path.exists():
        raise InputError(f"{path} exists; choose another name for the video")
    imageio = import_extra("imageio.v2", "video", "videos")
    first, count = next(frames), 0  # So that nothing is written where there is no renderer.
    options: dict[str, Any] = {"duration": 1000 / per_second, "loop": 0}
    if suffix == ".mp4":
        import_extra("imageio_ffmpeg", "video", "videos")
        options = {"fps": per_second, "macro_block_size": 2, "ffmpeg_log_level": "error"}
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        warnings.catch_warnings(),
        files.replacing(path) as file,
        imageio.get_writer(file, format=suffix, **options) as writer,
    ):
        warnings.filterwarnings("ignore", r"os\.fork")  # JAX's. The child becomes ffmpeg at once.
        for frame in itertools.chain([first], frames):
            writer.append_data(frame)
            count += 1
    return count
