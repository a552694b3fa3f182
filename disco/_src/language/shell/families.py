"""Nine families of generated file work. The splits share no wording, file name or word."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from disco._src.language.shell.tasks import Check, ShellTask

SPLITS = ("train", "validation", "test")
OUTPUT = "{output}"  # In a plan, the first word of the shell's last reply.


class Family(NamedTuple):
    names: str  # What its prompts name. Families with the same are told apart by wording alone.
    plan: tuple[str, ...]  # The turns that solve it.
    wordings: tuple[str, ...]  # The last four are the test split's, and two more validation's.

    def wordings_of(self, split: str) -> Sequence[str]:
        spans = {"train": slice(-6), "validation": slice(-6, -4), "test": slice(-4, None)}
        return self.wordings[spans[split]]


FAMILIES = {
    "count_lines": Family(
        "file",
        ("$ wc -l {file}", OUTPUT),
        (
            "How many lines does {file} have?",
            "Count the lines in {file}.",
            "Give the number of lines of {file}.",
            "What is the line count of {file}?",
            "{file} has how many lines?",
            "Tell me how long {file} is, in lines.",
            "Open {file} and count its lines.",
            "I need the total number of lines in {file}.",
            "Report how many lines are in {file}.",
            "For {file}, what is the number of lines?",
            "Find out how many lines {file} contains.",
            "Please give me a count of the lines of {file}.",
            "Could you work out the number of lines in {file}?",
            "Look at {file}. How many lines are there?",
            "State the line total for {file}.",
            "I wonder how many lines make up {file}.",
        ),
    ),
    "first_line": Family(
        "file",
        ("$ head -1 {file}", OUTPUT),
        (
            "What is the first line of {file}?",
            "Show the first line in {file}.",
            "Give the top line of {file}.",
            "What does {file} start with?",
            "{file} begins with which line?",
            "Tell me what is at the beginning of {file}.",
            "Open {file} and read its first line.",
            "I need the line at the start of {file}.",
            "Report which line comes first in {file}.",
            "For {file}, what is the line at the top?",
            "Find out which line {file} starts with.",
            "Please give me the very first line of {file}.",
            "Could you print the line that {file} begins with?",
            "Look at {file}. What is on its first line?",
            "State the topmost line of {file}.",
            "I wonder what the first line of {file} says.",
        ),
    ),
    "last_line": Family(
        "file",
        ("$ tail -1 {file}", OUTPUT),
        (
            "What is the last line of {file}?",
            "Show the final line in {file}.",
            "Give the bottom line of {file}.",
            "What does {file} end with?",
            "{file} finishes with which line?",
            "Tell me what is at the end of {file}.",
            "Open {file} and read its last line.",
            "I need the line at the bottom of {file}.",
            "Report which line comes last in {file}.",
            "For {file}, what is the line at the end?",
            "Find out which line {file} ends with.",
            "Please give me the very last line of {file}.",
            "Could you print the line that {file} finishes with?",
            "Look at {file}. What is on its last line?",
            "State the final line of {file}.",
            "I wonder what the last line of {file} says.",
        ),
    ),
    "follow_pointer": Family(
        "file",
        ("$ cat {file}", f"$ cat {OUTPUT}", OUTPUT),
        (
            "{file} names another file. What is in that one?",
            "Show the file that {file} points to.",
            "Give the text of the file named in {file}.",
            "What does the file that {file} refers to say?",
            "{file} points to a second file. Read it.",
            "Tell me what is in the other file that {file} mentions.",
            "Open {file} and read the file that it names.",
            "I need the contents of the file that {file} links to.",
            "Report the text of the file which {file} points at.",
            "For {file}, what is in the file that it refers to?",
            "Find out what the file named inside {file} says.",
            "Please follow {file} to another file, and give me its text.",
            "Could you print the file that {file} points to?",
            "Look at {file}. What is in the file that it names?",
            "State the contents of the file referred to in {file}.",
            "I wonder what the other file named in {file} holds.",
        ),
    ),
    "find_word": Family(
        "word",
        ("$ grep -l {word} *", OUTPUT),
        (
            "Which file contains {word}?",
            "Find the file with the word {word}.",
            "Name the file that has {word} in it.",
            "Where is the word {word}?",
            "{word} is in one of the files. Which?",
            "Tell me what file mentions {word}.",
            "Search for {word} and give the file's name.",
            "I need the name of the file holding {word}.",
            "Report which file has the word {word}.",
            "One file contains {word}. What is its name?",
            "In which file does {word} appear?",
            "Please give me the file where {word} is found.",
            "Could you locate the file that contains {word}?",
            "Look for {word}. Which file is it in?",
            "State the name of the file that includes {word}.",
            "I wonder which file holds the word {word}.",
        ),
    ),
    "delete_match": Family(
        "word",
        ("$ rm $(grep -l {word} *)", "done"),
        (
            "Delete the file that contains {word}.",
            "Remove the file with the word {word}.",
            "Erase the file that has {word} in it.",
            "Get rid of the file where {word} is.",
            "{word} is in one of the files. Delete it.",
            "Can you remove whatever file mentions {word}?",
            "Search for {word} and delete that file.",
            "I need the file holding {word} removed.",
            "Remove whichever file has the word {word}.",
            "One file contains {word}. Erase it.",
            "Delete the file in which {word} appears.",
            "Please remove the file where {word} is found.",
            "Could you delete the file that contains {word}?",
            "Look for {word}, and remove the file it is in.",
            "Discard the file that includes {word}.",
            "I want the file with the word {word} deleted.",
        ),
    ),
    "copy_file": Family(
        "file new",
        ("$ cp {file} {new}", "done"),
        (
            "Copy {file} to {new}.",
            "Make a copy of {file} called {new}.",
            "Duplicate {file} as {new}.",
            "Back up {file} to {new}.",
            "{file} should be copied to {new}.",
            "Can you create a duplicate of {file} named {new}?",
            "Take {file} and copy it into {new}.",
            "I need a second copy of {file}, with the name {new}.",
            "Save a copy of {file} under the name {new}.",
            "For {file}, make a duplicate called {new}.",
            "Create a copy of {file}, and call it {new}.",
            "Please duplicate the file {file} into {new}.",
            "Could you copy {file}, naming the copy {new}?",
            "Look for {file}, and duplicate it as {new}.",
            "Write a copy of {file} to {new}.",
            "I want {file} copied under the name {new}.",
        ),
    ),
    "rename_file": Family(
        "file new",
        ("$ mv {file} {new}", "done"),
        (
            "Rename {file} to {new}.",
            "Move {file} to {new}.",
            "Change the name of {file} to {new}.",
            "Give {file} the new name {new}.",
            "{file} should be renamed to {new}.",
            "Can you move {file} so that it is named {new}?",
            "Take {file} and rename it as {new}.",
            "I need {file} moved, with the name {new}.",
            "Move the file {file} over to the name {new}.",
            "For {file}, change its name to {new}.",
            "Rename {file}, and call it {new}.",
            "Please move the file {file} into {new}.",
            "Could you rename {file}, making it {new}?",
            "Look for {file}, and change its name to {new}.",
            "Switch the name of {file} to {new}.",
            "I want {file} renamed as {new}.",
        ),
    ),
    "file_away": Family(
        "file new",
        ("$ mkdir {new}", "$ mv {file} {new}", "done"),
        (
            "Put {file} in a new folder called {new}.",
            "Move {file} into a new directory, {new}.",
            "Make a folder {new}, and move {file} there.",
            "Create the directory {new} and put {file} inside it.",
            "{file} belongs in a folder named {new}.",
            "Can you file {file} away in a new directory {new}?",
            "Take {file} and place it in a new folder, {new}.",
            "I need a directory {new}, with {file} moved into it.",
            "Set up a folder called {new}, and put {file} in it.",
            "For {file}, make a directory {new} and move it inside.",
            "Create a folder with the name {new}, then place {file} there.",
            "Please put {file} into a new directory named {new}.",
            "Could you move {file} to a fresh folder named {new}?",
            "Look for {file}, and put it in a new directory {new}.",
            "Store {file} inside a new folder, {new}.",
            "I want {file} placed in a directory called {new}.",
        ),
    ),
}

# Of each six in a row, one is validation's and one the test split's.
_STEMS = """
    notes draft report data config index log list plan menu story memo budget diary letter table
    summary recipe agenda ticket order invoice record script photo music travel garden school
    office market paper review survey chart guide journal ledger manual outline poem quiz roster
    sketch thesis update video work archive backlog catalog design essay form goals history ideas
    jobs keys labels maps news offers prices questions rules sales tasks users votes wishes alerts
"""
_WORDS = """
    apple river stone cloud tiger piano lemon forest window candle bridge rabbit silver ocean
    pepper button castle dragon engine feather guitar hammer island jacket kitten ladder magnet
    needle orange pencil queen rocket saddle turtle valley wagon yellow zebra anchor basket camera
    desert eagle flower grape helmet igloo jungle kettle lizard mirror napkin onion parrot quilt
    ribbon spider tomato violin walnut barrel cactus donkey elbow falcon ginger harbor insect jelly
    koala lantern meadow nickel otter pillow raven salmon temple umbrella velvet whale acorn butter
    cherry dolphin ember fossil glacier honey ivory
"""


def _part(words: str, split: str) -> list[str]:
    wanted = {"train": (0, 1, 2, 3), "validation": (4,), "test": (5,)}[split]
    return [word for number, word in enumerate(words.split()) if number % 6 in wanted]


def generate(
    family: str, split: str, rng: random.Random, teacher_accuracy: float = 1.0
) -> ShellTask:
    """A new task. Its `solution` is its own plan with the probability `teacher_accuracy`.

    Otherwise it is that of any family whose prompts name the same things, its own among them.
    """
    new, *stems = rng.sample(_part(_STEMS, split), 4)
    file, other, third = (f"{stem}.txt" for stem in stems)
    word, *words = rng.sample(_part(_WORDS, split), 12)
    lines = {file: words[: rng.randint(1, 7)], other: words[7:9], third: words[9:]}
    if family == "follow_pointer":
        lines[file], lines[other] = [other], [word]
    else:
        lines[file].insert(rng.randint(0, len(lines[file])), word)
    files = {name: "".join(f"{x}\n" for x in lines[name]) for name in sorted(lines)}

    answers = {
        "count_lines": str(len(lines[file])),
        "first_line": lines[file][0],
        "last_line": lines[file][-1],
        "follow_pointer": word,
        "find_word": file,
    }
    changes: dict[str, dict[str, str | None]] = {
        "delete_match": {file: None},
        "copy_file": {new: files[file]},
        "rename_file": {file: None, new: files[file]},
        "file_away": {file: None, f"{new}/{file}": files[file]},
    }
    own = FAMILIES[family]
    named = {"file": file, "new": new, "word": word, "output": OUTPUT}
    prompt = rng.choice(own.wordings_of(split)).format(**named)
    guess = rng.choice([x for x in FAMILIES.values() if x.names == own.names])
    plan = (own if rng.random() < teacher_accuracy else guess).plan
    if own.names == "file":  # Or a pointer is seldom followed, and RL never sees that pay.
        plan = (plan[0], *own.plan[1:])
    return ShellTask(
        prompt=prompt,
        files=files,
        check=Check(answer=answers.get(family), files=files | changes.get(family, {})),
        family=family,
        solution=tuple(turn.format(**named) for turn in plan),
    )
