"""Between a conversation and a model's tokens, by its own tokenizer and chat template."""

import copy
import datetime
import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn, Self

import jinja2.sandbox

from disco._src.core.conversation import Call, Message
from disco._src.core.errors import InputError
from disco._src.core.imports import blaming
from disco._src.language.calls import DOLLAR, NATIVE, TAGGED_JSON, Syntax, Tools, describe_tools
from disco._src.language.tasks.base import tool_schema

_SPOKEN = "\ue000spoken\ue001"  # Stands for a turn whose tokens are known already.
_DATE = datetime.date(2025, 1, 1)  # For templates that ask. Today's would change the scores.
_JOINER = "\u2060"  # It has no width.
_PROBE = Call("call_0001", "look_up", {"word": "a"})  # Shows how a template writes a call.
_PROBE_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string"}}}
_SAMPLE = (
    Message("user", "Count  12 lines,\n\tplease: é."),
    Message("assistant", "$ wc -l a.txt"),
    Message("user", "twelve"),
)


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
    """Until `speaking` says otherwise, a call is `$ ls`, and its reply is a user's message."""

    syntax: Syntax = DOLLAR
    is_native = False  # Whether tools and their replies go through the template.
    thinks = False

    def __init__(
        self, tokenizer: Any, template: str, variables: Mapping[str, Any], ends: Collection[int]
    ):
        """`variables` are the template's, such as `bos_token`. Each of `ends` ends a text."""
        self._tokenizer, self._variables = tokenizer, variables
        added = tokenizer.get_added_tokens_decoder().values()
        controls = [re.escape(x.content) for x in added if x.special and len(x.content) > 1]
        self._controls = re.compile("|".join([*controls, _SPOKEN]))
        tags = [re.escape(x.content) for x in added if re.fullmatch(r"<.+>", x.content)]
        self._tags = re.compile("|".join([*tags, _SPOKEN]))  # Such as </tool_response>.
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

    def speaking(self, native: bool, in_shell: bool, thinks: bool) -> Self:
        """A copy with the template's own syntax for calls, if it has one and `native` asks."""
        chat = copy.copy(self)
        own = self._own_syntax() if native else None
        chat.syntax = own or (DOLLAR if in_shell else TAGGED_JSON)
        chat.is_native = own is not None
        chat.thinks = thinks
        chat._opening = chat._render([Message("user", "a")], spoken=None)
        return chat

    def _own_syntax(self) -> Syntax | None:
        tools = [tool_schema(_PROBE.name, "Looks a word up.", _PROBE_PARAMETERS)]
        turns: list[dict[str, Any]] = [{"role": "user", "content": "a"}]
        if _PROBE.name not in self._apply(turns, tools):
            return None
        function = {"name": _PROBE.name, "arguments": _PROBE.arguments}
        calls = [{"id": _PROBE.id, "type": "function", "function": function}]
        turns.append({"role": "assistant", "content": "", "tool_calls": calls})
        written = "".join(self._apply(turns, tools).split())
        for syntax in NATIVE:
            if "".join(syntax.write("", [_PROBE]).split()) in written:
                return syntax
        raise InputError(
            "the model's chat template calls tools in a way that is not supported; write "
            "--config.episodes.native_tools=False"
        )

    def spoken_text(self, message: Message) -> str:
        """What a model says for a message, after the template's opening of its turn."""
        text = self._without_thought(message)
        if not (message.thought and self.thinks):
            return text
        place = message.thought_place
        place = place if "{}" in place else "<think>\n{}\n</think>\n\n"
        if self._opening.rstrip().endswith("<think>"):
            place = place.lstrip().removeprefix("<think>").lstrip()
        return place.replace("{}", message.thought) + text

    def from_shell(self, turn: str) -> str:
        """A turn of a solution, where a command is `$ ls`, as this model says it."""
        _, calls = DOLLAR.split(turn, ())
        return self.syntax.write("", calls) if calls and self.syntax is not DOLLAR else turn

    def _without_thought(self, message: Message) -> str:
        return (
            self.syntax.write(message.content, message.calls) if message.calls else message.content
        )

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
        self, messages: Sequence[Message], spoken: int | None, last: int | None, tools: Tools = ()
    ) -> list[int]:
        """The tokens that lead to the model's turn after `messages`.

        They start after message number `spoken`, whose last token was `last`, or else at the top.
        """
        tokens = self._encode(self._render(messages, spoken, tools))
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
        return self._controls.sub(_broken, text)

    def _render(self, messages: Sequence[Message], spoken: int | None, tools: Tools = ()) -> str:
        roles, turns = {"tool": "user", "developer": "system"}, list[dict[str, Any]]()
        for number, message in enumerate(messages):
            text = _SPOKEN if number == spoken else self._as_text(self._without_thought(message))
            if message.role == "tool" and self.is_native:
                turns.append({"role": "tool", "content": self._tags.sub(_broken, text)})
            elif message.role == "tool" and number and messages[number - 1].role == "tool":
                turns[-1]["content"] += f"\n{text}"  # Some templates insist on taking turns.
            else:
                turns.append({"role": roles.get(message.role, message.role), "content": text})
        tools = json.loads(self._as_text(_to_json(tools)))
        if tools and not self.is_native and self.syntax is not DOLLAR:
            own = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
            turns.insert(
                0, {"role": "system", "content": "\n\n".join([*own, describe_tools(tools)])}
            )
        text = self._apply(turns, tools if self.is_native else ())
        if spoken is not None and text.count(_SPOKEN) != 1:
            raise InputError("the model's chat template drops, repeats or rewrites earlier answers")
        return text.rpartition(_SPOKEN)[2]

    def _apply(self, turns: Sequence[Mapping[str, Any]], tools: Tools) -> str:
        # transformers always defines tools and documents, and templates test them against none.
        options = {"tools": tools or None, "documents": None, "enable_thinking": self.thinks}
        with blaming("the model's chat template"):
            return self._template.render(
                messages=turns, add_generation_prompt=True, **options, **self._variables
            )


def _broken(token: re.Match[str]) -> str:
    return f"{token[0][0]}{_JOINER}{token[0][1:]}"
