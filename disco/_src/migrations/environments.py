"""The environments that an earlier release meant by the names in its files."""

import re

from disco._src.core.byte_bounds import PIXELS
from disco._src.envs.base import AnyEnvironment
from disco._src.envs.host import HostEnvironment
from disco._src.envs.names import split_options
from disco._src.migrations.spaces import is_after_0_2

# By library: the option that, when true, gives its games as 0.2.0 had them.
_EARLIER_GAMES = {"atari": "use_fire_reset", "xminigrid": "see_through_walls"}


def game_of_0_2(name: str) -> str:
    """The name under which today's release has what `name` was then."""
    base, options = split_options(name)
    option = _EARLIER_GAMES.get(base.partition("/")[0])
    if option is None or option in options or ":" in base or "/MiniGrid-Empty" in base:
        return name
    return f"{name}{',' if options else ':'}{option}=True"


def differs_from_0_2(name: str, env: AnyEnvironment) -> bool:
    """Whether 0.2.0 trained or scored something else under this name."""
    has_move_limit = re.fullmatch(r"pgx/\w*(chess|shogi)", name.strip())
    if has_move_limit or game_of_0_2(name) != name or is_after_0_2(env.action_space):
        return True
    if not isinstance(env, HostEnvironment):
        return False
    was_misread = env.has_own_actions or env.has_own_generators
    scales_bytes = any(ends != PIXELS for ends in env.byte_bounds.values())
    remembers = env.needs_statistics or env.moves_on
    return any((was_misread, scales_bytes, remembers, env.has_own_score))
