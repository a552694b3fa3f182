"""Between a conversation and a model's tokens, by its own tokenizer and chat template."""

import datetime
import hashlib
import json
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox

from disco._src.core.conversation import Call, Message
from disco._src.core.errors import InputError
from disco._src.core.imports import blaming
from disco._src.language.shell.tasks import COMMAND_MARK

_SPOKEN = "\ue000spoken\ue001"  # Stands for a turn whose tokens are known already.
_DATE = datetime.date(2025, 1, 1)  # For templates that ask. Today's would change the scores.
_JOINER = "\u2060"  # It has no width.
# transformers always defines the last two, and templates test them against none.
_OPTIONS = {
    "add_generation_prompt": True,
    "enable_thinking": False,
    "tools": None,
    "documents": None,
}
_SAMPLE = (
    Message("user", "Count  12 lines,\n\tplease: é."),
    Message("assistant", "$ wc -l a.txt"),
    Message("user", "twelve"),
)


def spoken_text(message: Message) -> str:
    """What a model says for a message. Calls become one script after a $, without other words."""
    script = "\n".join(map(_command, message.calls))
    return f"{COMMAND_MARK} {script}" if message.calls else message.content


def _command(call: Call) -> str:
    if isinstance(arguments := call.arguments, str):
        return f"{call.name} {arguments}"
    command = arguments.get("command", arguments.get("cmd"))
    if isinstance(command, list):
        return shlex.join(map(str, command))
    if isinstance(command, str):
        return command
    return f"{call.name} {json.dumps(arguments, ensure_ascii=False)}"


def _refuse(reason: str) -> NoReturn:
    raise InputError(reason)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The filter that templates are written for. Jinja's own sorts keys, and escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class ChatFormat:
    """A tool's reply is given to the model as a user's message, which every template takes."""

    def __init__(
        self, tokenizer: Any, template: str, variables: Mapping[str, Any], ends: Collection[int]
    ):
        """`variables` are the template's, such as `bos_token`. Each of `ends` ends a text."""
        self._tokenizer, self._variables = tokenizer, variables
        added = tokenizer.get_added_tokens_decoder().values()
        controls = [re.escape(x.content) for x in added if x.special and len(x.content) > 1]
        self._controls = re.compile("|".join([*controls, _SPOKEN]))
        vocabulary = json.dumps(tokenizer.get_vocab(), sort_keys=True)
        self.digest = hashlib.sha256(vocabulary.encode()).hexdigest()[:8]  # Of that alone.
        self._source = template

        # A template is code from the hub, so it gets the sandbox that transformers gives it.
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": _DATE.strftime}
        jinja.filters["tojson"] = _to_json
        # These blocks only mark what transformers trains on.
        template = re.sub(r"({%-?\s*)generation(\s*-?%})", r"\1if true\2", template)
        template = re.sub(r"({%-?\s*)endgeneration(\s*-?%})", r"\1endif\2", template)
        with blaming("the model's chat template"):
            self._template = jinja.from_string(template)
        self._opening = self._render([Message("user", "a")], spoken=None)
        closing = self._render(_SAMPLE, spoken=1).partition(_SAMPLE[2].content)[0]
        special = {x for x, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        found = [x for x in self._encode(closing) if x in special or x in ends] or sorted(ends)
        if not found:
            raise InputError("the model's chat template has no token that ends a turn")
        self.end_of_turn, self.ends = found[0], {found[0], *ends}

    def definition(self) -> list[Any]:
        """As JSON, all that decides a conversation's tokens."""
        tokenizer = json.loads(self._tokenizer.to_str())
        splits_controls = self._tokenizer.encode_special_tokens
        return [tokenizer, splits_controls, self._source, dict(self._variables), sorted(self.ends)]

    def reads_like(self, other: "ChatFormat") -> bool:
        """Whether both have one vocabulary, and give the same tokens for a sample conversation."""
        ours, theirs = (x.between(_SAMPLE, None, None) for x in (self, other))
        return self.digest == other.digest and ours == theirs

    def between(
        self, messages: Sequence[Message], spoken: int | None, last: int | None
    ) -> list[int]:
        """The tokens that lead to the model's turn after `messages`.

        They start after message number `spoken`, whose last token was `last`, or else at the top.
        """
        tokens = self._encode(self._render(messages, spoken))
        if spoken is not None and last in tokens[:2] and last == self.end_of_turn:
            return tokens[tokens.index(last) + 1 :]
        return tokens

    def turn(self, text: str) -> list[int]:
        """Encoded in its place, as some tokenizers put a space before a text that stands alone."""
        before, text = self._encode(self._opening), self._as_text(text)
        both = self._encode(self._opening + text)
        tokens = both[len(before) :] if both[: len(before)] == before else self._encode(text)
        return [*tokens, self.end_of_turn]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False)

    def shortened(self, text: str, most: int) -> str:
        """Its start and its end, if it has over `most` tokens."""
        if len(tokens := self._encode(self._as_text(text))) <= most:
            return text
        return f"{self.decode(tokens[: most // 2])} ... {self.decode(tokens[-(most // 2) :])}"

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def _as_text(self, text: str) -> str:
        """So that a file which spells a control token cannot end its turn."""
        text = text.encode(errors="replace").decode()  # JSON can hold half a character.
        return self._controls.sub(lambda match: f"{match[0][0]}{_JOINER}{match[0][1:]}", text)

    def _render(self, messages: Sequence[Message], spoken: int | None) -> str:
        roles, turns = {"tool": "user", "developer": "system"}, list[dict[str, str]]()
        for number, message in enumerate(messages):
            text = _SPOKEN if number == spoken else self._as_text(spoken_text(message))
            if message.role == "tool" and number and messages[number - 1].role == "tool":
                turns[-1]["content"] += f"\n{text}"  # Some templates insist on taking turns.
            else:
                turns.append({"role": roles.get(message.role, message.role), "content": text})
        with blaming("the model's chat template"):
            text = self._template.render(messages=turns, **_OPTIONS, **self._variables)
        if spoken is not None and text.count(_SPOKEN) != 1:
            raise InputError("the model's chat template drops, repeats or rewrites earlier answers")
        return text.rpartition(_SPOKEN)[2]
