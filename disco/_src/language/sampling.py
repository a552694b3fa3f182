"""Plays groups of episodes: all speak a turn, token by token, and then their commands run."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pydantic

from disco._src.core.errors import InputError
from disco._src.core.settings import Positive, Settings, Size
from disco._src.core.types import Tree
from disco._src.language.chat import ChatFormat
from disco._src.language.choices import NextTokens
from disco._src.language.episodes import Episode
from disco._src.language.forest import ROOT, PrefixTree, padded_size
from disco._src.language.model import LanguageModel, Reader
from disco._src.language.shell.sandbox import Sandbox, disk_bytes
from disco._src.language.shell.tasks import Reward, Session, Task
from disco._src.runtime.threads import num_cores


class EpisodeSettings(Settings):
    system: str = "Use $ to run a command."
    """The system prompt. If it is empty, the chat template's own applies."""
    temperature: Positive = 1.0
    """Logits are divided by this, in sampling and in RL alike."""
    max_turns: Size = 3
    """The model's commands and its answer together."""
    max_turn_tokens: Size = 16
    """A turn that has not ended by then ends the episode, and is not run."""
    max_reply_tokens: Annotated[Size, pydantic.Field(ge=2)] = 16
    """A longer reply of the shell loses its middle."""


@dataclasses.dataclass
class _Speaker:
    session: Session
    episode: Episode
    tree: int
    rng: np.random.Generator | None  # None to take the likeliest token.
    node: int = ROOT
    said: list[int] = dataclasses.field(default_factory=list)  # In this turn.


@dataclasses.dataclass(frozen=True)
class Sampler:
    model: LanguageModel
    chat: ChatFormat
    sandbox: Sandbox
    settings: EpisodeSettings
    reward: Reward | None = None

    def play(
        self, params: Tree, tasks: Sequence[Task], group_size: int, seed: Sequence[int] | None
    ) -> list[Episode]:
        """A group for each task, in order. With no `seed`, every token is the likeliest."""
        trees, speakers = [PrefixTree() for _ in tasks], []
        for number, (task, tree) in enumerate(zip(tasks, trees, strict=True)):
            for member in range(group_size):
                rng = None if seed is None else np.random.default_rng([*seed, number, member])
                session = Session(task, self.sandbox, self.settings.system)
                speakers.append(_Speaker(session, Episode(tree), number, rng))
        reader, going = Reader(self.model, params, trees), speakers
        with concurrent.futures.ThreadPoolExecutor(2 * num_cores()) as pool:
            for _ in range(self.settings.max_turns):
                for speaker in going:
                    self._listen(speaker)
                self._speak(params, reader, going)
                going = [
                    x for x, more in zip(going, pool.map(self._act, going), strict=True) if more
                ]
            # A user's function need not be safe for threads.
            score = functools.partial(Session.reward, own=self.reward)
            rewards = (map if self.reward else pool.map)(score, [x.session for x in speakers])
            for speaker, reward in zip(speakers, rewards, strict=True):
                speaker.episode.reward = reward
                speaker.episode.is_cut = speaker.session.answer is None
                speaker.episode.has_cut_reply = speaker.session.has_cut_reply
                speaker.episode.conversation = speaker.session.conversation
        return [speaker.episode for speaker in speakers]

    def shortened(self, reply: str) -> str:
        return self.chat.shortened(reply, self.settings.max_reply_tokens)

    def most_tokens(self, task: Task) -> int:
        """Roughly, of one episode. It refuses a task that the model or the sandbox cannot hold."""
        settings, most = self.settings, self.model.architecture.max_position_embeddings
        if disk_bytes(task.files) > (disk := self.sandbox.settings.disk_mb) << 20:
            raise InputError(f"the task {task.prompt[:40]!r} needs a sandbox.disk_mb over {disk}")
        messages = Session(task, self.sandbox, settings.system).messages
        turns = settings.max_turns * (settings.max_turn_tokens + settings.max_reply_tokens)
        if (length := len(self.chat.between(messages, None, None)) + turns) > most:
            raise InputError(
                f"an episode of the task {task.prompt[:40]!r} may take {length:,} tokens, "
                f"and the model reads {most:,}"
            )
        return length

    def _listen(self, speaker: _Speaker) -> None:
        episode, last = speaker.episode, speaker.said[-1:]
        spoken = episode.messages[-1] if last else None
        heard = self.chat.between(speaker.session.messages, spoken, last[0] if last else None)
        speaker.node, speaker.said = episode.tree.extend(speaker.node, last + heard), []

    def _speak(self, params: Tree, reader: Reader, speakers: Sequence[_Speaker]) -> None:
        """One turn of each. Its last token is left unread, as the episode may end there."""
        model, settings = self.model, self.settings
        while speakers:
            following, rows = next_tokens(
                model, params, reader, [(x.tree, x.node) for x in speakers], settings.temperature
            )
            going = []
            for speaker, row in zip(speakers, rows, strict=True):
                rng, episode = speaker.rng, speaker.episode
                token = following.likeliest(row) if rng is None else following.sample(row, rng)
                message = len(speaker.session.messages)
                episode.add_step(speaker.node, following.choice(row, token), message)
                speaker.said.append(token)
                if token not in self.chat.ends and len(speaker.said) < settings.max_turn_tokens:
                    speaker.node = episode.tree.extend(speaker.node, [token])
                    going.append(speaker)
            speakers = going

    def _act(self, speaker: _Speaker) -> bool:
        """Whether the episode goes on."""
        if speaker.said[-1] not in self.chat.ends:
            speaker.session.cut_short(self.chat.decode(speaker.said))
            return False
        text = self.chat.decode(speaker.said[:-1])
        return speaker.session.take_turn(text, self.shortened) is not None


def next_tokens(
    model: LanguageModel,
    params: Tree,
    reader: Reader,
    places: Sequence[tuple[int, int]],
    temperature: float,
) -> tuple[NextTokens, list[int]]:
    """The distributions after the distinct `places`, each a tree and a node, and each one's row."""
    reader.catch_up()
    rows = {place: row for row, place in enumerate(dict.fromkeys(places))}
    hidden = np.zeros((padded_size(len(rows)), model.architecture.hidden_size), np.float32)
    hidden[: len(rows)] = [reader.outputs[tree][node] for tree, node in rows]
    following = NextTokens(model.part(params, "output"), model.architecture, hidden, temperature)
    return following, [rows[place] for place in places]


def label(
    model: LanguageModel, params: Tree, episodes: Sequence[Episode], temperature: float
) -> None:
    """Gives every step this model's probabilities. Each episode has a tree of its own."""
    reader = Reader(model, params, [episode.tree for episode in episodes])
    places = [(number, node) for number, x in enumerate(episodes) for node in x.nodes]
    following, rows = next_tokens(model, params, reader, places, temperature)
    remaining = iter(rows)
    for episode in episodes:
        episode.choices = [following.choice(next(remaining), x.tokens[0]) for x in episode.choices]
        episode.tree.frozen_outputs.clear()  # They are of no use to another model.
