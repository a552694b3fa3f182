"""Computes the best possible return of those games whose optimum is not plain from their rules.

python -m benchmarks.transfer.optima
"""

import itertools

import gymnasium
import jax
import numpy as np
import xminigrid
from xminigrid.core.constants import Tiles

LAYOUTS = 1000
_AHEAD = ((-1, 0), (0, 1), (1, 0), (0, -1))


def frozen_lake(map_name: str, steps: int) -> float:
    """By dynamic programming over the steps left, on Gymnasium's table, which gymnax's follows."""
    table = gymnasium.make("FrozenLake-v1", map_name=map_name).unwrapped.P  # type: ignore[attr-defined]
    value = [0.0] * len(table)
    for _ in range(steps):
        value = [
            max(sum(p * (r + value[to] * (not over)) for p, to, r, over in x) for x in its.values())
            for its in table.values()
        ]
    return value[0]


def fewest_steps(tiles: np.ndarray, position: tuple[int, int], direction: int) -> int:
    """To the goal of a grid [H, W] with one key and one door."""
    # A stage of 1 holds the key, and 2 has opened the door.
    seen = frontier = {(*position, direction, 0)}
    for steps in itertools.count(1):
        reached = set()
        for row, column, facing, stage in frontier:
            ahead = row + _AHEAD[facing][0], column + _AHEAD[facing][1]
            tile = tiles[ahead]
            opens = (tile, stage) == (Tiles.DOOR_LOCKED, 1)
            if tile == Tiles.GOAL:
                return steps
            reached |= {(row, column, (facing + turn) % 4, stage) for turn in (1, -1)}
            if opens or (tile, stage) == (Tiles.KEY, 0):
                reached.add((row, column, facing, stage + 1))
            elif (
                tile == Tiles.FLOOR
                or (tile == Tiles.KEY)
                or (tile, stage) == (Tiles.DOOR_LOCKED, 2)
            ):
                reached.add((*ahead, facing, stage))
        frontier, seen = reached - seen, seen | reached
    raise AssertionError


def key_and_door(name: str) -> float:
    """The mean over layouts, for an agent that sees the whole grid."""
    env, params = xminigrid.make(name)
    keys = jax.random.split(jax.random.key(0), LAYOUTS)
    states = jax.device_get(
        jax.jit(jax.vmap(lambda key: env.reset(params, key).state.replace(key=0)))(keys)
    )
    starts = zip(states.grid[..., 0], states.agent.position, states.agent.direction, strict=True)
    steps = np.mean([fewest_steps(x, (int(y[0]), int(y[1])), int(z)) for x, y, z in starts])
    return float(1 - 0.9 * steps / params.max_steps)


def main() -> None:
    print(f"FrozenLake 8x8: {frozen_lake('8x8', 200):.3f}")
    for name in ("MiniGrid-DoorKey-8x8", "MiniGrid-DoorKey-6x6"):
        print(f"{name}: {key_and_door(name):.3f}")


if __name__ == "__main__":
    main()
