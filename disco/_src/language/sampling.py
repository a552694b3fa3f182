"""Plays groups of episodes: all speak a turn, and then their calls run."""

import concurrent.futures
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import pydantic

from disco._src.core.errors import InputError
from disco._src.core.settings import Positive, Settings, Size
from disco._src.core.types import Tree
from disco._src.language.chat import ChatFormat
from disco._src.language.decoding import Decoder
from disco._src.language.episodes import Episode
from disco._src.language.forest import ROOT, Place, PrefixTree
from disco._src.language.model import LanguageModel
from disco._src.language.tasks.base import Task, TextEnvironment
from disco._src.language.tasks.rewards import Progress, Rewards
from disco._src.language.tasks.session import Session
from disco._src.runtime.threads import num_cores


class EpisodeSettings(Settings):
    system: str | None = None
    """The system prompt of tasks that have none. If it is empty, the chat template's own applies.
    None means that too, unless the model must be told to write a command after a $."""
    temperature: Positive = 1.0
    """Logits are divided by this, in sampling and in RL alike."""
    max_turns: Size = 8
    """The model's turns, its answer among them. Tasks with no tools have one."""
    max_turn_tokens: Size = 512
    """A turn that has not ended by then ends the episode, and its calls are not run. Unless you set
    them, these three limits grow to what the tasks' answers and solutions need."""
    max_reply_tokens: Annotated[Size, pydantic.Field(ge=2)] = 512
    """A longer reply of a tool loses its middle."""
    native_tools: bool = True
    """Call tools as the model's chat template does, if it has a way."""
    thinking: bool = True
    """Let the chat template ask for thoughts, and imitate those of the warm-up's chats."""
    at_once: Size | None = None
    """Episodes that are played at once, as a server may limit. None means all that fit."""


@dataclasses.dataclass
class _Speaker:
    session: Session
    episode: Episode
    seed: np.ndarray | None  # [2] uint32, or None to take the likeliest tokens.
    node: int = ROOT
    said: list[int] = dataclasses.field(default_factory=list)  # In its last turn.


def _two_words(seed: Sequence[int]) -> np.ndarray:
    return np.random.SeedSequence(seed).generate_state(2)


@dataclasses.dataclass(frozen=True)
class Sampler:
    model: LanguageModel
    chat: ChatFormat
    environment_of: Callable[[Task], TextEnvironment]
    settings: EpisodeSettings
    rewards: Rewards

    def play(
        self,
        params: Tree,
        tasks: Sequence[Task],
        group_size: int,
        seed: Sequence[int] | None,
        progress: Progress = Progress(),  # noqa: B008 (a tuple)
    ) -> list[Episode]:
        """A group for each task, in order. With no `seed`, every token is the likeliest."""
        speakers = []
        for number, task in enumerate(tasks):
            tree = PrefixTree()
            for member in range(group_size):
                own = None if seed is None else _two_words([*seed, number, member])
                speakers.append(_Speaker(self.session(task), Episode(tree), own))
        fitting = max(self.model.cached_at_once // max(map(self._most_tokens, tasks)), 1)
        size = min(self.settings.at_once or fitting, fitting)
        for start in range(0, len(speakers), size):
            self._play_at_once(params, speakers[start : start + size])

        scores = self.rewards.score([speaker.session for speaker in speakers], progress)
        for speaker, score in zip(speakers, scores, strict=True):
            speaker.episode.score = score
            speaker.episode.is_cut = speaker.session.is_cut
            speaker.episode.has_cut_reply = speaker.session.has_cut_reply
            speaker.episode.conversation = speaker.session.conversation
        return [speaker.episode for speaker in speakers]

    def session(self, task: Task) -> Session:
        return Session(task, self.environment_of(task), self.chat.syntax)

    def shortened(self, reply: str) -> str:
        return self.chat.shortened(reply, self.settings.max_reply_tokens)

    def check_reads(self, task: Task) -> None:
        """Refuses a task whose prompt leaves the model no room for a whole turn."""
        self._check_room(task.text, self._prompt_tokens(task) + self.settings.max_turn_tokens)

    def _check_room(self, text: str, tokens: int) -> None:
        if tokens > (most := self.model.architecture.max_position_embeddings):
            raise InputError(
                f"the task {text[:40]!r} and a turn of episodes.max_turn_tokens may take "
                f"{tokens:,} tokens, and the model reads {most:,}"
            )

    def _prompt_tokens(self, task: Task) -> int:
        """Without what its environment adds."""
        return len(self.chat.between(task.prompt, None, None)) if task.text else 0

    def _most_tokens(self, task: Task) -> int:
        settings = self.settings
        replies = (settings.max_turns - 1) * settings.max_reply_tokens
        most = self._prompt_tokens(task) + settings.max_turns * settings.max_turn_tokens + replies
        return min(most, self.model.architecture.max_position_embeddings)

    def _play_at_once(self, params: Tree, speakers: Sequence[_Speaker]) -> None:
        decoder = Decoder(self.model, params, self.settings.temperature, self.chat.ends)
        sessions = [speaker.session for speaker in speakers]
        with contextlib.ExitStack() as stack:
            for session in sessions:
                stack.callback(session.environment.close)
            pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(2 * num_cores()))
            each: Any = pool.map if sessions[0].environment.is_thread_safe else map
            begin = functools.partial(Session.begin, system=self.settings.system or "")
            list(each(begin, sessions))
            going = speakers
            for _ in range(self.settings.max_turns):
                if not (going := list(filter(self._listen, going))):
                    break
                self._speak(decoder, going)
                going = [x for x, more in zip(going, each(self._act, going), strict=True) if more]
            list((each if sessions[0].task.grade is None else map)(Session.finish, sessions))
        decoder.leave_frozen_outputs()

    def _listen(self, speaker: _Speaker) -> bool:
        """Whether the model's context has room for another turn."""
        episode, session, last = speaker.episode, speaker.session, speaker.said[-1:]
        spoken, token = (episode.messages[-1], last[0]) if last else (None, None)
        heard = self.chat.between(session.messages, spoken, token, session.environment.tools)
        speaker.node = episode.tree.extend(speaker.node, last + heard)
        if not last:
            self._check_room(session.conversation.task, len(heard) + self.settings.max_turn_tokens)
        return self._room(speaker) > 0

    def _room(self, speaker: _Speaker) -> int:
        length = speaker.episode.tree.positions[speaker.node] + 1
        most = self.model.architecture.max_position_embeddings
        return min(self.settings.max_turn_tokens, most - length)

    def _speak(self, decoder: Decoder, speakers: Sequence[_Speaker]) -> None:
        """One turn of each. Its last token is left unread, as the episode may end there."""
        places = [Place(x.episode.tree, x.node) for x in speakers]
        seeds = None if speakers[0].seed is None else np.array([x.seed for x in speakers])
        turns = decoder.speak(places, list(map(self._room, speakers)), seeds)
        for speaker, choices in zip(speakers, turns, strict=True):
            episode, speaker.said = speaker.episode, []
            for choice in choices:
                speaker.node = episode.tree.extend(speaker.node, speaker.said[-1:])
                episode.add_step(speaker.node, choice, len(speaker.session.messages))
                speaker.said.append(int(choice.tokens[0]))
            speaker.session.tokens += speaker.said

    def _act(self, speaker: _Speaker) -> bool:
        """Whether the episode goes on."""
        if speaker.said[-1] not in self.chat.ends:
            speaker.session.cut_short(self.chat.decode(speaker.said))
            return False
        return speaker.session.take_turn(self.chat.decode(speaker.said[:-1]), self.shortened)
