"""The page of rollouts, in a real browser."""

import json

import numpy as np
import pytest
from browser import emulate, open_browser
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

import disco
from disco._src.core.conversation import Conversation, Message
from disco._src.envs.tools.tasks import LongestFile
from disco._src.traces.store import write_traces
from disco._src.traces.trace import Origin, Trace
from disco._src.traces.viewer import page as viewer
from experiments import convert, evaluate, view

HOSTILE = "</script><b>x"
COUNTS = ("turn", "finished", "calls", "average", "size")


class HostileNames(LongestFile):
    def file_name(self, world, file, stem):
        return HOSTILE if file == 0 else super().file_name(world, file, stem)


def chat(reward, **fields):
    calls = [{"name": "read", "arguments": {"path": name}} for name in ("a", "b")]
    replies = [{"role": "tool", "content": text} for text in ("first", "<img src=x>")]
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": HOSTILE}]
    said = [{"role": "assistant", "reasoning_content": "Let me look.", "tool_calls": calls}]
    messages = [*asked, *said, *replies, {"role": "assistant", "content": "It is a. \ud800"}]
    return json.dumps({"messages": messages, "reward": reward, **fields})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The page, and the traces of its tool task and of Catch."""
    folder = tmp_path_factory.mktemp("viewer")
    flags = ["--rule=grpo", "--seeds=1", "--steps=1000", "--config.agent.network.torso=8"]
    flags += ["--config.episodes=2", "--config.traces.ages=0", "--config.traces.num_groups=3"]
    for name, env in (("tools", f"{__file__}:HostileNames"), ("catch", "catch/4x3")):
        places = [f"--workdir={folder / name}", f"--save_traces={folder / name}"]
        assert (
            evaluate.main([*flags, f"--env={env}", "--config.agent.rollout_length=7", *places]) == 0
        )
    (folder / "model.jsonl").write_text("\n".join(map(chat, (1, 0, 0, 1))))
    sources = [str(folder / name) for name in ("tools", "catch", "model.jsonl")]
    assert view.main([*sources, f"--output={folder / 'page.html'}"]) == 0
    return folder / "page.html", *(list(disco.read_traces(source)) for source in sources[:2])


@pytest.fixture(scope="module")
def chrome():
    with open_browser() as browser:
        yield browser


class Page:
    def __init__(self, chrome):
        self.chrome, self.run = chrome, chrome.execute_script

    def __getitem__(self, name):
        return self.chrome.find_element("id", name)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])]"
        return self.run(
            f"{script}.filter(x => x.checkVisibility()).map(x => x.textContent)", selector
        )

    def turn(self):
        return int(self["turn"].text.split()[0])

    def choose(self, name, index):
        Select(self[name]).select_by_index(index)

    def press(self, *keys):
        ActionChains(self.chrome).send_keys(*keys).perform()


def open_page(chrome, path, width=1400):
    emulate(chrome, width, "light")
    chrome.get(path.as_uri())
    # The test is the clock, so nothing here depends on how fast the machine is.
    chrome.execute_script(
        "window.ticking = null;"
        "window.setInterval = (tick, delay) => { ticking = {tick, delay}; return 1 };"
        "window.clearInterval = () => { ticking = null };"
    )
    return Page(chrome)


@pytest.fixture
def page(chrome, made):
    page = open_page(chrome, made[0])
    page.press("r")
    yield page
    assert chrome.get_log("browser") == []


@pytest.fixture
def show(chrome, tmp_path):
    """Opens the page of some chat records, at their last turn."""

    def show(records, *flags, width=1400):
        source, output = tmp_path / "chats.jsonl", tmp_path / "page.html"
        source.write_text("\n".join(map(json.dumps, records)))
        assert view.main([str(source), f"--output={output}", *flags]) == 0
        page = open_page(chrome, output, width)
        page["end"].click()
        return page

    yield show
    assert chrome.get_log("browser") == []


def said(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def record(question="Why?", before=(), after=(), **fields):
    messages = [*before, said("user", question), *after, said("assistant", "Because.")]
    return {"messages": messages, "group": "g", **fields}


def called(arguments, reply="done"):
    call = {"name": "copy", "arguments": arguments}
    return [said("assistant", tool_calls=[call]), said("tool", reply)]


def group_of(traces, step, group):
    step = sorted({trace.training_step for trace in traces})[step]
    return [trace for trace in traces if (trace.training_step, trace.group) == (step, str(group))]


@pytest.mark.parametrize(("step", "group"), [(0, 0), (0, 2), (1, 1)])
def test_the_counts_equal_the_traces_at_every_turn(page, made, step, group):
    page.choose("step", step)
    page.choose("group", group)
    page["reset"].click()
    traces = group_of(made[1], step, group)
    lengths = np.array([len(trace.rollout.action) for trace in traces])
    rewards = np.array([trace.reward for trace in traces])
    assert page["task"].text == traces[0].task
    for turn in range(lengths.max() + 1):
        done, (shown, finished, calls, average, size) = (
            lengths <= turn,
            (page[x].text for x in COUNTS),
        )
        assert (shown, finished) == (f"{turn} / {lengths.max()}", f"{done.sum()} / 8")
        assert (int(calls), size) == (np.minimum(lengths, turn).sum(), "8")
        assert (len(page.texts(".call")), len(page.texts(".chip"))) == (int(calls), done.sum())
        if done.any():
            assert float(average) == pytest.approx(rewards[done].mean(), abs=1e-3)
        if turn:
            latest = traces[np.flatnonzero(lengths >= turn)[-1]].conversation
            call = [call for message in latest.messages for call in message.calls][turn - 1]
            assert page["last"].text == " ".join([call.name, *call.arguments.values()])
        page["forward"].click()
    chips = [text.replace("−", "-").split()[1::2] for text in page.texts(".chip")]
    advantages = (rewards - rewards.mean()) / (rewards.std() or 1)
    np.testing.assert_allclose(np.array(chips, float).T, [rewards, advantages], atol=0.006)
    replies = [m.content for x in traces for m in x.conversation.messages if m.role == "tool"]
    assert page.texts(".reply") == replies


def test_play_pause_reset_and_steps(page):
    page["play"].click()
    page.run("ticking.tick()")
    assert page.turn() == 1
    page["pause"].click()
    assert page.run("return ticking") is None
    for button, turn in (("forward", 2), ("back", 1), ("reset", 0), ("back", 0)):
        page[button].click()
        assert page.turn() == turn
    assert page.texts(".call") == []
    page["end"].click()
    assert page["finished"].text == "8 / 8"
    page["play"].click()
    assert page.turn() == 0
    page.run("while (ticking) ticking.tick()")  # It stops by itself.
    assert page["finished"].text == "8 / 8"


def test_the_slider_sets_the_speed_and_a_real_clock_plays_to_the_end(page):
    page["play"].click()
    for key, text, delay in ((Keys.HOME, "0.25×", 3200), (Keys.END, "2×", 400)):
        page["speed"].send_keys(key)
        assert (page["speed-text"].text, page.run("return ticking.delay")) == (text, delay)
    page.chrome.refresh()
    page["speed"].send_keys(Keys.END)
    page["play"].click()
    WebDriverWait(page.chrome, 60, 0.1).until(lambda _: page["finished"].text == "8 / 8")


def test_the_keyboard_reaches_everything(page):
    for keys, turn in ((Keys.RIGHT * 2, 2), (Keys.LEFT, 1), ("r", 0)):
        page.press(keys)
        assert page.turn() == turn
    page.press(" ")
    assert page.run("return ticking") is not None
    page.press(" ", "e")
    assert (page.run("return ticking"), page["finished"].text) == (None, "8 / 8")
    stops = []
    for _ in range(12):
        page.press(Keys.TAB)
        stops.append(page.chrome.switch_to.active_element.get_attribute("id"))
    assert stops == [
        "run",
        "step",
        "group",
        "task",
        "play",
        "pause",
        "back",
        "forward",
        "end",
        "reset",
        "speed",
        "raw",
    ]
    page.press(" ")
    assert (len(page.texts("table")), page.run("return ticking")) == (8, None)


def test_the_raw_arrays_are_the_traces(page, made):
    page["raw"].click()
    steps = group_of(made[1], 1, 0)[0].rollout
    names, cells = (page.texts(f"article:first-child {tag}") for tag in ("th", "td"))
    columns = dict(zip(names, np.reshape(cells, (-1, len(names))).T.tolist(), strict=True))
    for name in ("first", "action", "reward", "terminated", "truncated", "valid"):
        assert [float(x) for x in columns[name] if x] == getattr(steps, name)[:, 0].tolist()
    assert columns["boundary"][0] == "opens"
    assert columns["boundary"][-2:] == ["terminates", "last observation"]
    seen = np.array([row.split() for row in columns["observation"]], float)
    np.testing.assert_allclose(seen, steps.observation[:, 0], atol=0.006)


def test_a_grid_shows_its_frames(page, made):
    page.choose("run", 1)
    boards = group_of(made[2], 1, 0)[0].rollout.observation[:, 0]
    read = (
        "return [...document.querySelector('canvas').getContext('2d').getImageData(0,0,3,4).data]"
    )
    for board in boards:

        def shows_it(_, board=board):
            return ((np.reshape(page.run(read), (4, 3, 4))[..., 2] > 100) == board).all()

        WebDriverWait(page.chrome, 20, 0.05).until(shows_it)
        page["forward"].click()
    page.chrome.get_log("browser")  # It advises on reading pixels back, which only this test does.


def test_a_models_thoughts_show_and_markup_stays_text(page):
    page["end"].click()
    assert all(text.startswith(HOSTILE) for text in page.texts("li:first-child .reply"))
    assert (
        len(page.texts("li:first-child .reply")),
        page.run("return document.querySelector('b')"),
    ) == (8, None)
    page.choose("run", 2)
    assert (page["task"].text, page["calls"].text, page["turn"].text) == (HOSTILE, "8", "2 / 2")
    assert page.texts(".thought") == ["Let me look."] * 4
    assert page.texts(".reply") == ["first", "<img src=x>"] * 4
    assert [text.split()[-1] for text in page.texts(".chip")] == [
        "+1.00",
        "−1.00",
        "−1.00",
        "+1.00",
    ]
    assert page.run("return document.querySelectorAll('b, img, script').length") == 2


def test_it_fits_a_narrow_screen_in_light_and_dark(page):
    page["end"].click()
    for scheme, light in (("light", True), ("dark", False)):
        emulate(page.chrome, 320, scheme)
        for _ in range(2):
            assert page.run(
                "const x = document.documentElement; return x.scrollWidth <= x.clientWidth"
            )
            page["raw"].click()
        colour = page.run("return getComputedStyle(document.body).backgroundColor")
        assert (int(colour[4:].split(",")[0]) > 128) == light


def questions(*orders):
    """At step i, the questions of `orders[i]`, in groups that are numbered by position."""
    return [
        record(question, step=step, group=group)
        for step, order in enumerate(orders)
        for group, question in enumerate(order)
    ]


def test_another_training_step_shows_the_same_question_or_says_that_it_does_not(show):
    page = show(questions("CAB", "XYZ", "ABC"))
    page.choose("group", 1)
    page.choose("step", 0)
    assert (page["task"].text, page["turn"].text) == ("B", "1 / 1")
    page.choose("step", 1)
    assert page["task"].text == "Y"
    assert "not on this page" in page["notice"].text
    page.choose("step", 2)
    assert (page["task"].text, page["notice"].text) == ("B", "")
    assert "left out" not in page["about"].text


def test_each_step_keeps_the_same_questions_and_counts_the_groups_left_out(show):
    page = show(questions("ABCDE", "EDCBA") * 2, "--groups=2")
    assert "Groups left out: 3 of 5" in page["about"].text
    for group, question in enumerate("BA"):
        page.choose("step", 1)
        page.choose("group", group)
        assert (page["task"].text, page["size"].text) == (question, "2")
        page.choose("step", 0)
        assert (page["task"].text, page["size"].text) == (question, "2")


def test_different_calls_read_differently(show):
    given = [{"to": "b", "from": "a"}, {"from": "b", "to": "a"}, {"to": "b"}, {"from": "b"}]
    given += [{"to": "1"}, {"to": 1}, "b", {}]
    page = show([record(after=called(arguments)) for arguments in given])
    assert len(set(page.texts(".call"))) == len(given)


@pytest.mark.parametrize(
    "make",
    [
        lambda word: record(before=[said("system", word)]),
        lambda word: record(before=[said("system", "Be brief."), said("developer", word)]),
        lambda word: record(before=[said("assistant", word)]),
        lambda word: record(tools=[{"type": "function", "function": {"name": word}}]),
        lambda word: record(word),
    ],
    ids=["system", "developer", "greeting", "tools", "task"],
)
def test_each_rollout_shows_what_only_it_was_given(show, make):
    cards = show([make("apple"), make("pear")]).texts("article")
    assert [("apple" in card, "pear" in card) for card in cards] == [(True, False), (False, True)]


def test_a_shared_prompt_is_shown_once_with_its_examples(show):
    prompt = [said("system", "Be brief."), said("user", "One?"), said("assistant", "1")]
    page = show([{"prompt": [*prompt, said("user", "Two?")], "completion": "2"}] * 2)
    text = page.run("return document.querySelector('.task').textContent")
    assert [text.count(words) for words in ("Be brief.", "One?", "Two?")] == [1, 1, 1]
    assert not any("Be brief." in card for card in page.texts("article"))


def test_names_and_weights_show(chrome, tmp_path):
    messages = [Message("user", "Why?", name="ann"), Message("assistant", "Oops.", weight=0)]
    messages += [Message("user", "No.", name="bo"), Message("assistant", "So.", name="bot")]
    messages += [Message("assistant", "Half.", weight=0.5), Message("assistant", "Plain.")]
    trace = Trace(Origin("run"), "g", task="Why?", conversation=Conversation(tuple(messages)))
    (tmp_path / "page.html").write_text(viewer.render(viewer.gather([trace], 1)), "utf-8")
    page = open_page(chrome, tmp_path / "page.html")
    page["end"].click()
    page["opening"].click()
    assert page.texts("#opening p, .speaker, .note") == [
        "user (ann): Why?",
        "assistant (weight 0, not trained on)",
        "user (bo): No.",
        "assistant (bot)",
        "assistant (weight 0.5)",
    ]


@pytest.mark.parametrize(
    ("rewards", "shown", "advantages"),
    [
        ([1.001, 1.004], "1.001 1.004", "−1.00 +1.00"),
        ([1, 1 + 1e-9], "1 1.000000001", "−1.00 +1.00"),
        ([2e-12, 1e-12], "2e−12 1e−12", "+1.00 −1.00"),
        ([1234567, 1234568], "1234567 1234568", "−1.00 +1.00"),
        ([0.1 + 0.2, 0.3, 0.3], "0.3 0.3 0.3", "0.00 0.00 0.00"),
        ([0.1 + 0.2 - 0.3, 0], "5.55112e−17 0", "0.00 0.00"),
        ([0.699999988079071, 0.7000000476837158], "0.7 0.7", "0.00 0.00"),  # Float32 neighbours.
        ([0.1, 0.2, 0.3], "0.1 0.2 0.3", "−1.22 0.00 +1.22"),
    ],
)
def test_rewards_can_be_told_apart_and_rounding_is_no_advantage(show, rewards, shown, advantages):
    chips = [text.split() for text in show([record(reward=x) for x in rewards]).texts(".chip")]
    assert [" ".join(chip[i] for chip in chips) for i in (1, 3)] == [shown, advantages]


def test_the_group_average_includes_the_rollouts_that_are_not_shown(show):
    page = show([record(reward=int(i >= 64)) for i in range(80)])
    assert (page["size"].text, page["average"].text) == ("80 (64 shown)", "0.2")


@pytest.mark.parametrize("clicked", ["play", "pause", "forward", "reset", "speed", "raw"])
def test_space_plays_and_pauses_whatever_was_clicked(page, clicked):
    page[clicked].click()
    for playing in (clicked != "play", clicked == "play"):
        page.press(" ")
        assert page.run("return ticking !== null") == playing
    assert page["raw"].is_selected() == (clicked == "raw")


def test_a_long_reply_expands_and_stays_so(show):
    page = show([record(after=called({}, "\n".join(map(str, range(120)))))])
    hidden = "const x = document.querySelector('.reply'); return x.scrollHeight - x.clientHeight"
    assert page.run(hidden) > 1000
    assert page.texts("article button") == ["Show all 120 lines"]
    page.chrome.find_element("css selector", "article button").click()
    page.press(Keys.LEFT)
    assert (page.turn(), page.run(hidden)) == (1, 0)


@pytest.mark.parametrize(
    ("count", "reply", "width", "rows"),
    [(8, "ok", 1280, [4, 4]), (8, "word " * 60, 1280, [4, 4]), (6, "ok", 900, [3, 3])],
    ids=["short", "wordy", "six"],
)
def test_rollouts_fill_their_rows_evenly(show, count, reply, width, rows):
    page = show([record(after=called({}, reply))] * count, width=width)
    tops = "return [...document.querySelectorAll('article')].map(x => x.offsetTop)"
    assert np.unique(page.run(tops), return_counts=True)[1].tolist() == rows
    emulate(page.chrome, 1600, "light")
    if reply == "ok":
        WebDriverWait(page.chrome, 20, 0.05).until(lambda _: len(set(page.run(tops))) == 1)


def test_the_address_keeps_the_place(page, made):
    def place():
        values = [page[name].get_attribute("value") for name in ("run", "step", "group", "speed")]
        return *values, page.turn(), page["raw"].is_selected()

    for name, index in (("run", 1), ("step", 0), ("group", 2)):
        page.choose(name, index)
    page["speed"].send_keys(Keys.END)
    page["raw"].click()
    page.press("r", Keys.RIGHT * 2)
    before, address = place(), page.chrome.current_url
    page.chrome.refresh()
    assert place() == before
    page.chrome.get(f"{made[0].as_uri()}#run=gone&turn=x")
    WebDriverWait(page.chrome, 20, 0.05).until(lambda _: "no run gone" in page["notice"].text)
    assert page.turn() == 0
    page.chrome.get(address)
    WebDriverWait(page.chrome, 20, 0.05).until(lambda _: place() == before)


def test_the_raw_arrays_follow_the_step_and_lose_no_digit(chrome, tmp_path):
    numbers, never = 1000 + np.arange(301, dtype=np.float32) / 8, np.zeros((300, 1), bool)
    log = {"observation": numbers[:, None, None], "reward": numbers[:-1, None]}
    log |= {"action": never.astype(int), "terminated": never, "truncated": never}
    np.savez(tmp_path / "log.npz", **log)
    flags = ["--reward=after_action", "--final_observation=dropped", "--num_actions=2"]
    assert convert.main([str(tmp_path / "log.npz"), f"--output={tmp_path / 'log'}", *flags]) == 0
    assert view.main([str(tmp_path / "log"), f"--output={tmp_path / 'page.html'}"]) == 0
    page = open_page(chrome, tmp_path / "page.html")
    page["reset"].click()
    page.run("for (let i = 0; i < 150; i++) document.getElementById('forward').click()")
    visible = (
        "const box = document.querySelector('.current td').getBoundingClientRect();"
        "return document.elementFromPoint(box.x + 5, box.y + 5)?.textContent"
    )
    for button, row in (("raw", "150"), ("forward", "151"), ("end", "300"), ("reset", "0")):
        page[button].click()
        assert page.run(visible) == row
    assert page.texts("tr:nth-child(2) td").count("1000.125") == 2


def test_a_page_replaces_no_other_file_and_needs_traces(made, tmp_path, capsys):
    (tmp_path / "notes.html").write_text("mine")
    assert view.main([str(made[0].parent), f"--output={tmp_path / 'notes.html'}"]) == 2
    assert view.main([str(tmp_path), f"--output={tmp_path / 'new.html'}"]) == 2
    assert "holds no traces" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.glob("*.html")] == ["mine"]


@pytest.fixture
def watch(chrome, tmp_path):
    """Opens the page of some traces, as they come back from their shards."""

    def watch(traces):
        write_traces(tmp_path / "traces", traces)
        assert view.main([str(tmp_path / "traces"), f"--output={tmp_path / 'page.html'}"]) == 0
        return open_page(chrome, tmp_path / "page.html")

    yield watch
    assert chrome.get_log("browser") == []


def episode(observation, length, ending="terminated"):
    """[length, 1]. `observation` has [length + 1, 1, ...] arrays."""
    last = (np.arange(length) == length - 1)[:, None]
    return disco.Rollout(
        observation=observation,
        first=(np.arange(length + 1) == 0)[:, None],
        action=np.zeros((length, 1), np.int32),
        reward=np.float32(last),
        terminated=last & (ending == "terminated"),
        truncated=last & (ending == "truncated"),
        valid=np.ones_like(last),
        behaviour_logits=np.zeros((length, 1, 2), np.float32),
    )


def played(run, first_seen, ending="terminated"):
    rollout = episode(np.full((3, 1, 1), first_seen, np.float32), 2, ending)
    return Trace(Origin(run, env="maze"), "0", 0, "maze", 1.0, rollout)


def spoken(step=0, group="0", ending="terminated", answers=True, **fields):
    """A language model's episode: tokens 10 to 12 are a command, and 13 and 14 the answer."""
    call = disco.Call("1", "sh", {"command": "ls"})
    messages = [Message("user", "Count."), Message("assistant", calls=(call,))]
    messages += [Message("tool", "a b", call_id="1"), *[Message("assistant", "2")] * answers]
    numbers = [1, 1, 1, *[3, 3] * answers]
    seen = {"message": np.array([*numbers, numbers[-1]])[:, None]}
    seen["tokens"] = 10 + np.arange(len(numbers) + 1)[:, None, None]
    rollout, chat = episode(seen, len(numbers), ending), Conversation(tuple(messages))
    return Trace(Origin("model"), group, step, "Count.", 1.0, rollout, chat, **fields)


def test_another_start_state_is_another_task(watch):
    page = watch([played("a", 1), played("b", 1), played("c", 2)])
    notices = {}
    for run in ("a", "b", "c"):
        Select(page["run"]).select_by_value(run)
        notices[run] = page["notice"].text
    assert notices["b"] == ""
    assert "another start" in notices["c"]


def test_a_directory_is_followed_to_its_group_and_never_passed_off(watch):
    starts = {0: "", 1: "zx", 2: "yx", 3: "xy"}
    traces = [spoken(step, str(i), start=x) for step in starts for i, x in enumerate(starts[step])]
    page = watch([*traces, spoken(0)])
    page.choose("group", 1)
    for step, group, notice in ((2, "0", ""), (1, "1", "another start"), (0, "0", "may be")):
        page.choose("step", step)
        assert page["group"].get_attribute("value") == group
        assert notice in page["notice"].text
        assert bool(notice) == bool(page["notice"].text)


def test_a_question_after_the_same_examples_is_another_task(show):
    def asked(question, step, group):
        after = [said("assistant", "2"), said("user", question)]
        return record("1 + 1?", after=after, step=step, group=group)

    page = show([asked("4?", 0, 0), asked("2?", 1, 0), asked("3?", 1, 1), asked("3?", 2, 0)])
    page.choose("step", 1)
    assert Select(page["group"]).first_selected_option.text == "1 · 3?"
    assert page["notice"].text == ""
    page.choose("step", 0)
    assert "This is another task" in page["notice"].text


def test_a_change_of_run_follows_the_new_runs_task(show):
    others = [x | {"run": "b"} for x in questions("YX", "XY")]
    page = show([*(x | {"run": "a"} for x in questions("A", "A")), *others])
    page.choose("run", 1)
    assert page["task"].text == "X"
    assert "This is another task" in page["notice"].text
    page.choose("step", 0)
    assert (page["task"].text, page["notice"].text) == ("X", "")


def test_a_language_models_rows_are_the_tokens_of_its_turn(watch):
    page = watch([spoken()])
    page["raw"].click()
    for button, rows in (("end", ["3", "4"]), ("back", ["0", "1", "2"]), ("back", [])):
        page[button].click()
        assert page.texts(".current td:first-child") == rows
    column = page.texts("th").index("token") + 1
    assert page.texts(f"td:nth-child({column})") == ["10", "11", "12", "13", "14", ""]


def test_a_preference_is_shown_on_its_answer_and_is_no_tool(show):
    page = show([{"prompt": "Why?", "chosen": "So.", "rejected": "No.", "tool_choice": "none"}])
    assert page.texts(".label, .text") == ["Preferred", "So.", "Rejected", "No."]
    assert page.texts("h3, summary") == ["Options"]


@pytest.mark.parametrize(
    ("traces", "reason"),
    [
        ([played("a", 1), played("a", 1, "truncated")], "limit on its steps"),
        ([played("a", 1), played("a", 1, None)], "recording ends"),
        ([spoken(), spoken(ending="truncated")], "out of tokens"),
        ([spoken(), spoken(answers=False)], "out of turns"),
    ],
)
def test_a_cut_episode_does_not_look_finished(watch, traces, reason):
    page = watch(traces)
    page["end"].click()
    assert page["finished"].text == "1 / 2, 1 cut short"
    assert page.texts("article:first-child .cut") == []
    assert reason in page.texts(".cut")[0]


def test_the_page_opens_on_its_outcomes_and_lists_groups_by_task(show):
    after = called({}, "line\n" * 10) * 40
    records = [record(x, after=after, reward=i % 2, group=None) for x in "AB" for i in range(8)]
    page = show(records)
    page.chrome.get(page.chrome.current_url.partition("#")[0])
    assert page["finished"].text == "8 / 8"
    listed = [option.text for option in Select(page["group"]).options]
    assert listed == ["A · mean reward 0.5", "B · mean reward 0.5"]
    tops = "return [...document.querySelectorAll('.chip')].map(x => x.getBoundingClientRect().top)"
    assert max(page.run(tops)[:4]) < 900  # The first screen.
    assert page.run("return document.body.scrollHeight") < 2 * 900


def test_the_largest_rewards_have_a_mean_and_advantages(show):
    page = show([record(reward=x) for x in (1.5e308, 1.5e308, -1.5e308)])
    assert [text.split()[-1] for text in page.texts(".chip")] == ["+0.71", "+0.71", "−1.41"]
    assert page["average"].text == "5e+307"
    assert "mean reward of 5e+307" in page["about"].text
