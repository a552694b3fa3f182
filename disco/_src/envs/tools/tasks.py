"""Three tasks for an agent with tools. A file's stem and its place in the listing tell nothing."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from disco._src.core.types import Array, Key
from disco._src.envs.tools.tool_use import ToolUse

_MAX_LINES = 500
_WORDS = ("amber", "basalt", "cobalt", "dune", "ember", "fjord", "garnet", "heron")


class Sources(NamedTuple):
    is_python: Array  # [F] bool
    lines: Array  # [F] int, all different.


class LongestFile(ToolUse):
    """Three of five files are Python. Another may well be longer than any of them."""

    num_files, max_turns = 5, 7
    tools = {"wc": "With the option -l, counts the lines of a file."}  # noqa: RUF012

    def draw(self, key: Key) -> Sources:
        count, (kind_key, lines_key, tie_key) = self.num_files, jax.random.split(key, 3)
        # Each length has a remainder of its own, so there is no tie.
        lines = count * jax.random.randint(lines_key, (count,), 1, _MAX_LINES // count)
        return Sources(_order(kind_key, count) < 3, lines + _order(tie_key, count))

    def right_file(self, world: Sources) -> Array:
        return jnp.argmax(world.lines * world.is_python)

    def replies(self, world: Sources) -> Mapping[str, Array]:
        return {"ls": world.is_python, "wc": 4 * world.lines / _MAX_LINES - 2}

    def prompt(self, world: Sources) -> str:
        return "Find the .py file with the most lines."

    def file_name(self, world: Sources, file: int, stem: str) -> str:
        return f"{stem}.py" if world.is_python[file] else f"{stem}.md"

    def arguments(self, world: Sources, tool: str, name: str) -> dict[str, str]:
        return {"option": "-l", "path": name}

    def reply_text(self, world: Sources, tool: str, file: int, names: Sequence[str]) -> str:
        return f"{world.lines[file]} {names[file]}"


class Haystack(NamedTuple):
    word: Array  # [] int
    holder: Array  # [] int


class FindWord(ToolUse):
    """One of six files holds a word, and there are turns to search five."""

    num_files, max_turns = 6, 7
    tools = {"grep": "Shows the lines of a file that hold a pattern."}  # noqa: RUF012

    def draw(self, key: Key) -> Haystack:
        return Haystack(*jax.random.randint(key, (2,), 0, jnp.array([len(_WORDS), self.num_files])))

    def right_file(self, world: Haystack) -> Array:
        return world.holder

    def replies(self, world: Haystack) -> Mapping[str, Array]:
        return {"grep": jnp.arange(self.num_files) == world.holder}

    def prompt(self, world: Haystack) -> str:
        return f'Find the file that holds the word "{_WORDS[world.word]}".'

    def arguments(self, world: Haystack, tool: str, name: str) -> dict[str, str]:
        return {"pattern": _WORDS[world.word], "path": name}

    def reply_text(self, world: Haystack, tool: str, file: int, names: Sequence[str]) -> str:
        return f"the password is {_WORDS[world.word]}" if file == world.holder else "(no match)"


class Chains(NamedTuple):
    """The files stand in a row, which is cut in two. Each points to the next of its part."""

    place: Array  # [F] int: of each file in the row. The first part is the one to follow.
    cut: Array  # [] int: the length of that part.


class FollowChain(ToolUse):
    """A chain of two to four files leads on from the first. The rest form a chain of their own."""

    num_files, max_turns = 6, 6
    tools = {"cat": "Shows a file."}  # noqa: RUF012

    def draw(self, key: Key) -> Chains:
        place_key, cut_key = jax.random.split(key)
        return Chains(_order(place_key, self.num_files), jax.random.randint(cut_key, (), 2, 5))

    def right_file(self, world: Chains) -> Array:
        return jnp.argmax(world.place == world.cut - 1)

    def replies(self, world: Chains) -> Mapping[str, Array]:
        follows = (world.place == world.place[:, None] + 1) & (world.place != world.cut)
        ends = ~follows.any(axis=-1, keepdims=True)
        return {"ls": world.place == 0, "cat": jnp.concatenate([follows, ends], axis=-1)}

    def prompt(self, world: Chains) -> str:
        return "Open the .start file, and follow where each file points. Find the last one."

    def file_name(self, world: Chains, file: int, stem: str) -> str:
        return f"{stem}.start" if world.place[file] == 0 else f"{stem}.txt"

    def reply_text(self, world: Chains, tool: str, file: int, names: Sequence[str]) -> str:
        following = world.place[file] + 1
        if following in (world.cut, self.num_files):
            return "The chain ends here."
        return f"See {names[list(world.place).index(following)]}."


def _order(key: Key, count: int) -> Array:
    """[count] int: a permutation. For so few, ranking by comparison is far faster than a sort."""
    draws = jax.random.randint(key, (count,), 0, 2**24) * count + jnp.arange(count)  # No ties.
    return jnp.sum(draws < draws[:, None], axis=-1)


TASKS: dict[str, type[ToolUse]] = {
    "tools/longest_file": LongestFile,
    "tools/find_word": FindWord,
    "tools/follow_chain": FollowChain,
}
