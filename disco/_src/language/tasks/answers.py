"""Grades a model's words against a task's answer, where the user gives no reward function."""

import re
from decimal import Decimal

_MARKS = re.compile(
    r"<answer>(.*?)</answer>|\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}|####(?!#)([^\n]*)\s*\Z",
    re.DOTALL,
)
# A fraction, a time or a version is one word, so that its last part does not pass for a number.
_NUMERIC = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|\.\d+)(?:[./:^]\d+)*")
_NUMBER = re.compile(r"-?(?:\d+\.?\d*|\.\d+)")


def final_answer(text: str) -> str:
    """What is marked last, by <answer>, \\boxed{} or GSM8K's ####. Otherwise all of it."""
    marked = _MARKS.findall(text)
    return ("".join(marked[-1]) if marked else text).strip()


def answer_like(right: str, words: str) -> str:
    """The final answer in `words`. If `right` is a number, it is the last number there."""
    given = final_answer(words)
    numbers = _NUMERIC.findall(given.replace("−", "-")) if _number(right) is not None else []
    return numbers[-1] if numbers else given


def grade(right: str, words: str) -> float:
    """1 or 0. A number is compared with the model's last, and text without regard to case."""
    given = answer_like(right, words).replace("−", "-")
    if (wanted := _number(right)) is not None:
        return float(_number(given) == wanted)
    return float(_plain(given) == _plain(right))


def _number(word: str) -> Decimal | None:
    digits = word.replace(",", "").replace("$", "")
    return Decimal(digits) if _NUMERIC.fullmatch(word) and _NUMBER.fullmatch(digits) else None


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")
