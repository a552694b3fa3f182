"""Atari games, in ale-py's vector emulator."""

from typing import Any

import ale_py
import numpy as np
from ale_py.vector_env import AtariVectorEnv

from disco._src.core.errors import check_known
from disco._src.envs.host import Copies, HostEnvironment, HostStep, View

# The others would break the rollout format, or make scores something other than the game's own.
_OPTIONS = (
    "frameskip",
    "full_action_space",
    "img_height",
    "img_width",
    "max_num_frames_per_episode",
    "maxpool",
    "noop_max",
    "num_threads",
    "repeat_action_probability",
    "stack_num",
    "use_fire_reset",
)
# ale-py ships these, but they need two players, and loading one ends the process.
_TWO_PLAYER_GAMES = {"combat", "joust", "maze_craze", "warlords"}

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # No banner for each game.


def names() -> list[str]:
    return [game for game in ale_py.roms.get_all_rom_ids() if game not in _TWO_PLAYER_GAMES]


class Atari(HostEnvironment):
    """Four grey frames of 84 by 84, four frames apart, as [H, W, 4] uint8. Rewards are raw."""

    frames_per_second = 15

    def __init__(self, game: str, /, **options: Any):
        check_known("option", options, _OPTIONS)
        self._game = game
        # The reference scores are of agents that had to press FIRE themselves.
        self.options = {"use_fire_reset": False} | options
        self.byte_bounds = {}
        super().__init__(f"atari/{game}", self.open(1).num_actions)

    def open(self, num_envs: int) -> "_Copies":
        return _Copies(AtariVectorEnv(self._game, num_envs, reward_clipping=False, **self.options))


class _Copies(Copies):
    def __init__(self, vector: Any):
        self._vector, self.num_actions = vector, int(vector.single_action_space.n)

    def reset(self, seed: int) -> View:
        self._frames = self._vector.reset(seed=seed)[0]
        return _view(self._frames)

    def step(self, action: np.ndarray) -> HostStep:
        # The emulator resets at the step after any ending, so padding follows terminations too.
        self._frames, reward, terminated, truncated, _ = self._vector.step(action)
        return HostStep(_view(self._frames), reward, terminated, truncated, terminated | truncated)

    def render(self) -> np.ndarray:
        """The newest frame that the agent saw, since this emulator draws no other."""
        return np.stack([self._frames[0, -1]] * 3, axis=-1)

    def close(self) -> None:
        self._vector.close()


def _view(frames: np.ndarray) -> View:
    """From `frames` [B, stack, H, W]."""
    return View(np.moveaxis(frames, 1, -1), None)
