"""Chats as people store them: nothing that bears on training is lost or invented unannounced."""

import contextlib
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import disco
from disco import Call, Message
from disco._src.traces import formats as trace_formats
from experiments import convert, view

ASK = {"role": "user", "content": "Où?"}
CALL = {
    "id": "call_0000",
    "type": "function",
    "function": {"name": "ls", "arguments": '{"d": "."}'},
}
REPLY = {"role": "tool", "content": "a.py"}
PLAIN = [ASK, {"role": "assistant", "reasoning_content": "Look.", "tool_calls": [CALL]}, REPLY]


def chats_of(tmp_path, text, encoding="utf-8"):
    (tmp_path / "in.jsonl").write_bytes(text.encode(encoding))
    return list(trace_formats.read_chats(tmp_path / "in.jsonl"))


def turn(**fields):
    return {"messages": [ASK, {"role": "assistant", **fields}, REPLY], "reward": 1}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": PLAIN, "reward": 1},
        {"messages": PLAIN, "metadata": {"reward": "1.0"}},
        {"prompt": "Où?", "completion": PLAIN[1:], "reward": True},
        turn(content="<think>\nLook.\n</think>\n\n", tool_calls=[CALL]),
        turn(content=[{"type": "thinking", "thinking": "Look."}], function_call=CALL["function"]),
        turn(content=None, thinking="Look.", tool_calls=[{"name": "ls", "args": {"d": "."}}]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_usual_spellings_of_a_chat_read_alike(tmp_path, record, encoding):
    [trace] = chats_of(tmp_path, f"\r\n{json.dumps(record, ensure_ascii=False)}\r\n\r\n", encoding)
    assert (trace.task, trace.reward) == ("Où?", 1)
    assert trace.conversation.messages == (
        Message("user", "Où?"),
        Message("assistant", thought="Look.", calls=(Call("call_0000", "ls", {"d": "."}),)),
        Message("tool", "a.py", call_id="call_0000"),
    )


def test_chats_with_one_prompt_form_a_group_and_a_garbled_call_is_kept(tmp_path):
    garbled = turn(tool_calls=[{"name": "ls", "arguments": '{"d": '}])
    records = [PLAIN, [ASK | {"content": "Other"}], garbled]
    one, other, same = chats_of(tmp_path, "\n".join(map(json.dumps, records)))
    assert one.group == same.group != other.group
    assert same.conversation.messages[1].calls[0].arguments == '{"d": '


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "line 2 of .* is not valid JSON"),
        ('{"text": "hello"}', "line 2 of .* is no conversation: messages"),
        ('[{"role": "narrator"}]', "line 2 of .*messages.0.role"),
        (json.dumps({"messages": PLAIN, "reward": "high"}), "line 2 of .*reward"),
        (json.dumps(turn(content=[{"type": "hologram"}])), "line 2 of .*'hologram'"),
        ('{"prompt": "a", "completion": null}', "write messages, or a prompt with a completion"),
        ('{"chosen": "a b", "rejected": "a c"}', "write messages, or a prompt"),
        ('{"prompt": "a", "completions": ["b"], "labels": [true]}', "each answer on a line"),
        ('[{"role": "user", "body": "a"}]', "no words; write them as content.*body"),
        ('[{"role": "user", "content": "a", "weight": -1}]', "messages.0.weight"),
        ('[{"from": "function_call", "value": "ls()"}]', 'write {"name"'),
        (json.dumps(turn(tool_calls=["ls"])), "tool_calls.0: write a JSON object"),
        (json.dumps(turn(tool_calls=[{"args": {}}])), "tool_calls.0: write a call as"),
        pytest.param("x" * (2**24 + 1), "line 2 of .* past the limit", id="long"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_imported(tmp_path, capsys, line, message):
    with pytest.raises(disco.InputError, match=message):
        chats_of(tmp_path, f"{json.dumps(PLAIN)}\n{line}")
    assert convert.main([str(tmp_path / "in.jsonl"), f"--output={tmp_path / 'out'}"]) == 2
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("data", [[], [{"type": "file", "name": "a.py"}], {"lines": None}])
def test_a_tools_data_is_kept_whole(tmp_path, data):
    [trace] = chats_of(tmp_path, json.dumps([*PLAIN[:2], {"role": "tool", "content": data}]))
    assert json.loads(trace.conversation.messages[-1].content) == data


def test_examples_greetings_and_images_do_not_merge_tasks(tmp_path):
    def asking(x):
        hello, question = {"role": "assistant", "content": "Hi"}, ASK | {"content": x}
        picture = ASK | {"content": [{"type": "image_url", "image_url": {"url": x}}]}
        few_shot = {"prompt": [ASK, hello, question], "completion": "4"}
        return few_shot, [hello, question, hello], [picture, hello]

    with pytest.warns(UserWarning, match="image_url|placeholders|weight 0"):
        traces = chats_of(tmp_path, "\n".join(map(json.dumps, asking("a") + asking("b"))))
    assert len({trace.group for trace in traces}) == 6
    assert [trace.task for trace in traces[:3]] == ["a", "a", "[image_url]"]


def through(folder, *records, dialect="openai", bare=True):
    """The records as `convert` exports them after importing them, and its warnings."""
    source, store, output = folder / "in.jsonl", folder / "store", folder / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, records)))
    with contextlib.redirect_stderr(io.StringIO()) as said:
        assert convert.main([str(source), f"--output={store}"]) == 0, said.getvalue()
        flags = [f"--output={output}", f"--dialect={dialect}", f"--bare={bare}"]
        assert convert.main([str(store), *flags]) == 0
    lines = [x.rpartition(".jsonl: ")[2] for x in said.getvalue().splitlines() if "warning" in x]
    return list(map(json.loads, output.read_text().splitlines())), lines


def says(content, role="assistant", **fields):
    return {"role": role, "content": content, **fields}


def calls(*names, start=0):
    functions = [{"name": name, "arguments": '{"d": "."}'} for name in names]
    numbered = enumerate(functions, start)
    return [{"id": f"call_{i:04d}", "type": "function", "function": x} for i, x in numbered]


def share_gpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


YES, NO, BRIEF = says("Yes."), says("No."), says("Be brief.", "system")
LS, WC = ({"name": name, "arguments": {"d": "."}} for name in ("ls", "wc"))
SCHEMA = {"name": "ls", "parameters": {"type": "object", "properties": {"d": {"default": None}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
USED = [ASK, says("", tool_calls=calls("ls")), says("a.py", "tool", tool_call_id="call_0000"), YES]
NAMED = [*USED[:2], USED[2] | {"name": "ls"}, YES]
LAYOUTS = {
    "refusal": ([ASK, says(None, refusal="No.")], {"messages": [ASK, NO]}),
    "parts and text": (
        [{"role": "user", "parts": ["Où?"]}, {"role": "assistant", "text": "Yes."}],
        {"messages": [ASK, YES]},
    ),
    "null messages": (
        {"messages": None, "prompt": "Où?", "completion": "Yes.", "label": float("nan")},
        {"messages": [ASK, YES]},
    ),
    "columns of JSON text": (
        {"messages": json.dumps(USED), "tools": [json.dumps(TOOLS[0])]},
        {"messages": USED, "tools": TOOLS},
    ),
    "calls as JSON text": (
        [ASK, says(None, tool_calls=[json.dumps(LS)]), REPLY, YES],
        {"messages": USED},
    ),
    "sharegpt": (
        {
            "conversations": share_gpt(
                ("human", "Où?"),
                ("function_call", json.dumps(LS)),
                ("observation", "a.py"),
                ("gpt", "Yes."),
            ),
            "system": "Be brief.",
            "tools": json.dumps([SCHEMA]),
        },
        {"messages": [BRIEF, *USED], "tools": TOOLS},
    ),
    "sharegpt with several calls": (
        share_gpt(("human", "Où?"), ("function_call", f"<think>Hm</think>{json.dumps([LS, WC])}")),
        {"messages": [ASK, says("", reasoning_content="Hm", tool_calls=calls("ls", "wc"))]},
    ),
    "llama-factory's parts": (
        [
            says([{"type": "text", "value": "Où?"}], "user", loss_weight=0.0),
            says(
                [
                    {"type": "reasoning", "value": "Hm"},
                    {"type": "tool_call", "value": json.dumps(LS)},
                ],
                loss_weight=0.0,
            ),
        ],
        {"messages": [ASK, USED[1] | {"reasoning_content": "Hm", "weight": 0}]},
    ),
    "alpaca": (
        {"instruction": "a", "input": "b", "output": "Yes.", "history": [["Où?", "No."]]},
        {"messages": [ASK, NO, says("a\nb", "user"), YES]},
    ),
    "legacy functions": (
        {
            "messages": [
                ASK,
                says(None, function_call=LS),
                says("a.py", "function", name="ls"),
                YES,
            ],
            "functions": [SCHEMA],
            "parallel_tool_calls": False,
        },
        {"messages": NAMED, "tools": TOOLS, "parallel_tool_calls": False},
    ),
    "gemini": (
        {
            "systemInstruction": {"role": "user", "parts": [{"text": "Be brief."}]},
            "contents": [
                {"parts": [{"text": "Où?"}]},
                {"role": "model", "parts": [{"functionCall": {"name": "ls", "args": {"d": "."}}}]},
                {"parts": [{"functionResponse": {"name": "ls", "response": "a.py"}}]},
                {"role": "model", "parts": [{"text": "Hm", "thought": True}, {"text": "Yes."}]},
            ],
            "tools": [{"functionDeclarations": [SCHEMA]}],
        },
        {"messages": [BRIEF, *NAMED[:3], YES | {"reasoning_content": "Hm"}], "tools": TOOLS},
    ),
    "anthropic": (
        {
            "messages": [
                ASK,
                says([{"type": "tool_use", "id": "call_0000", "name": "ls", "input": {"d": "."}}]),
                says(
                    [{"type": "tool_result", "tool_use_id": "call_0000", "content": "a.py"}], "user"
                ),
                YES,
            ],
            "tools": [{"name": "ls", "input_schema": SCHEMA["parameters"]}],
        },
        {"messages": USED, "tools": TOOLS},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_kept_whole_without_a_warning(tmp_path, layout):
    record, expected = LAYOUTS[layout]
    assert through(tmp_path, record) == ([expected], [])


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"train": False}, {"loss": False}, {"masked": True}]
)
def test_a_masked_answer_stays_masked(tmp_path, flag):
    exported, said = through(tmp_path, [ASK, NO | flag, ASK, YES | {"weight": 1, "name": "Bo"}])
    expected = [ASK, NO | {"weight": 0}, ASK, YES | {"weight": 1, "name": "Bo"}]
    assert (json.dumps(exported), said) == (json.dumps([{"messages": expected}]), [])


def test_answers_within_a_prompt_are_masked_and_templates_are_said_to_ignore_that(tmp_path):
    record = {"prompt": [ASK, NO, ASK], "completion": [YES]}
    [exported], said = through(tmp_path, record, dialect="transformers")
    assert exported["messages"] == [ASK, NO | {"weight": 0}, ASK, YES]
    assert ["weight 0" in said[0], "templates ignore" in said[1]] == [True, True]


@pytest.mark.parametrize(
    "records",
    [
        [{"prompt": "Où?", "chosen": "Yes.", "rejected": "No."}],
        [{"chosen": [ASK, YES], "rejected": [ASK, NO]}],
        [{"chosen_messages": [ASK, YES], "rejected_messages": [ASK, NO]}],
        [{"messages": [ASK, YES], "chosen": [YES], "rejected": [NO]}],
        [{"conversations": [ASK], "chosen": share_gpt(("gpt", "Yes."))[0], "rejected": NO}],
        [{"input": {"messages": [ASK]}, "preferred_output": [YES], "non_preferred_output": [NO]}],
        [{"prompt": [ASK], "completion": [x], "label": x is YES} for x in (YES, NO)],
        [{"instruction": "Où?", "output": x["content"], "kto_tag": x is YES} for x in (YES, NO)],
    ],
)
def test_preferences_become_one_group_with_labels_and_rewards(tmp_path, records):
    (good, bad), [said] = through(tmp_path, *records, bare=False)
    assert (good["messages"], good["label"], good["reward"]) == ([ASK, YES], True, 1)
    assert (bad["messages"], bad["label"], bad["reward"]) == ([ASK, NO], False, 0)
    assert good["group"] == bad["group"]
    assert "--rewarded_only" in said


@pytest.mark.parametrize(
    ("ids", "replies", "answered"),
    [
        ([None, None], [{"name": "wc"}, {"name": "ls"}], ["wc", "ls"]),
        ([None, None], [{}, {"name": "ls"}], ["wc", "ls"]),
        (["x", "y"], [{}, {"tool_call_id": "x"}], ["wc", "ls"]),
        ([None, None], [{"tool_call_id": "x", "name": "wc"}, {"tool_call_id": "y"}], ["wc", "ls"]),
        (["call_0001", None], [{}, {}], ["ls", "wc"]),
    ],
)
def test_replies_find_their_calls(tmp_path, ids, replies, answered):
    asked = says(None, tool_calls=[LS | {"id": ids[0]}, WC | {"id": ids[1]}])
    [exported], _ = through(tmp_path, [ASK, asked, *(REPLY | x for x in replies)])
    names = {x["id"]: x["function"]["name"] for x in exported["messages"][1]["tool_calls"]}
    assert [names[x["tool_call_id"]] for x in exported["messages"][2:]] == answered


@pytest.mark.parametrize(
    "thought",
    [
        {"thinking": "Hm"},
        {"reasoning": "Hm"},
        {"content": "<think>\n{} Hm\n</think>\n\nYes."},
        {"content": "<think>\n\n</think>\n\nYes."},
    ],
)
def test_templates_get_each_replys_name_and_a_thought_where_it_stood(tmp_path, thought):
    [exported], _ = through(tmp_path, [*USED[:3], YES | thought], dialect="transformers")
    assert exported["messages"][1]["tool_calls"][0]["function"] == LS
    assert exported["messages"][2:] == [NAMED[2], YES | thought]


def test_calls_that_share_an_id_name_their_replies_in_order(tmp_path):
    asked = says(None, tool_calls=[LS | {"id": "x"}, WC | {"id": "x"}])
    [exported], _ = through(tmp_path, [ASK, asked, REPLY, REPLY], dialect="transformers")
    assert [x["name"] for x in exported["messages"][2:]] == ["ls", "wc"]


def test_convert_and_view_name_each_key_that_was_not_kept_once(tmp_path, capsys):
    answer = YES | {"loss": 0.37, "text": "Other", "audio": None}
    record = {"messages": [ASK, answer, ASK, answer], "id\n": 1, "metadata": {"split": "train"}}
    _, [said] = through(tmp_path, record, record)
    assert said == r"keys not kept: 'id\n', 'metadata.split', 'messages[].loss', 'messages[].text'"
    assert view.main([str(tmp_path / "in.jsonl"), f"--output={tmp_path / 'page.html'}"]) == 0
    assert capsys.readouterr().err.count(said) == 1


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_holds_many_conversations(tmp_path, indent):
    records = [{"instruction": x, "input": "", "output": "Yes."} for x in "ab"]
    assert [x.task for x in chats_of(tmp_path, json.dumps(records, indent=indent))] == ["a", "b"]


@pytest.mark.parametrize("arguments", ['{"x": null}', '{"x": NaN}', "[1]"])
def test_arguments_come_back_as_the_model_wrote_them(tmp_path, arguments):
    [exported], said = through(tmp_path, turn(tool_calls=[LS | {"arguments": arguments}]))
    assert exported["messages"][1]["tool_calls"][0]["function"]["arguments"] == arguments
    assert not said


WORDS = st.text(st.sampled_from('ab é{}"\\\n'), min_size=1, max_size=6)
NULLS = ["messages", "prompt", "completion", "chosen", "label", "tools", "reward", "system", "name"]
NULLS += ["content", "parts", "text", "weight", "refusal", "thinking", "tool_calls", "function"]
NULLS += ["id", "type", "tool_call_id", "function_call", "metadata", "image_url", "other"]


@st.composite
def scattered_chats(draw):
    """A record in a mix of spellings, its export for a template, and the unknown keys in it."""
    unknown = []

    def either(*choices):
        return draw(st.sampled_from(choices))

    def scatter(fields, strangers=True):
        if strangers and draw(st.booleans()):
            unknown.append(f"extra{len(unknown)}")
            fields = fields | {unknown[-1]: either(0, "x", [1], {"weight": 0})}
        return dict.fromkeys(draw(st.lists(st.sampled_from(NULLS), max_size=4))) | fields

    def add(role, kept, spelt=None):
        words, weight = draw(WORDS), either(None, 0, 1) if role == "assistant" else None
        typed = scatter({"type": "text", "text": words}, strangers=False)
        bodies = [{"content": words}, {"value": words}, {"text": words}, {"content": [typed]}, None]
        body = either(*bodies) or {"parts": [scatter({"text": words})]}
        if weight is not None:
            body |= either({"weight": weight}, {"train": bool(weight)}, {"masked": not weight})
            kept = kept | {"weight": weight}
        messages.append(scatter({either("role", "from"): role} | body | (spelt or {})))
        expected.append(says(words, role, **kept))

    messages, expected = [], []
    for number in range(draw(st.integers(1, 3))):
        add("user", *[either({}, {"name": "Al"})] * 2)
        names = draw(st.lists(st.sampled_from(["ls", "wc", "cat"]), unique=True))
        written, spelt = [], []
        for name in names:
            arguments, own = {"d": draw(WORDS)}, {"id": f"{name}{number}", "type": "function"}
            written.append(own | {"function": {"name": name, "arguments": arguments}})
            function = scatter(
                {"name": name, "arguments": either(arguments, json.dumps(arguments))}
            )
            call = function | own if draw(st.booleans()) else scatter(own | {"function": function})
            spelt.append(either(call, json.dumps(call)))
        thought = either({}, {"thinking": draw(WORDS)}, {"reasoning_content": draw(WORDS)})
        kept = thought | ({"tool_calls": written} if names else {})
        add("assistant", kept, thought | {"tool_calls": spelt})
        for name in draw(st.permutations(names)):
            link = {"name": name, "tool_call_id": f"{name}{number}"}
            key = either(*link)
            add("tool", link, {key: link[key]})
    halves = {"prompt": messages[:1], "completion": messages[1:]}
    layout = either({"messages": messages}, {"conversations": messages}, halves)
    reward = either(None, 0.0, 0.5)
    about = {"reward": reward} if draw(st.booleans()) else {"metadata": scatter({"reward": reward})}
    tools = [scatter({"type": "function", "function": scatter(SCHEMA, False)}, False)]
    record = scatter(layout | about | {"tools": tools})
    return record, {"messages": expected, "tools": TOOLS, "reward": reward}, unknown


@settings(max_examples=150)
@given(scattered_chats())
def test_nothing_is_lost_or_invented_without_a_warning(tmp_path_factory, chat):
    record, expected, unknown = chat
    folder = tmp_path_factory.mktemp("chat")
    [exported], said = through(folder, record, dialect="transformers", bare=False)
    assert exported.keys() - expected.keys() == {"group", "training_step", "run", "run_id"}
    assert {key: exported[key] for key in expected} == expected
    said = "".join(line for line in said if "templates ignore" not in line)
    named = said.removeprefix("keys not kept: ").split(", ") if said else []
    assert sorted(path.strip("'").rpartition(".")[2] for path in named) == sorted(unknown)


def test_a_file_that_0_1_0_imported_is_not_imported_beside_that(tmp_path, capsys):
    """That version dropped the weight. The folder's name is the one that it gave this file."""
    answer = {"role": "assistant", "content": "No.", "weight": 0}
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": [ASK, answer]}))
    (tmp_path / "old.jsonl").write_text(json.dumps({"messages": [ASK, answer | {"weight": None}]}))
    convert.main([str(tmp_path / "old.jsonl"), f"--output={tmp_path / 't'}"])
    next((tmp_path / "t").iterdir()).rename(tmp_path / "t" / "in_jsonl-62e334f5")
    line = [str(tmp_path / "in.jsonl"), f"--output={tmp_path / 't'}"]
    assert convert.main(line) == 2
    assert "in_jsonl-62e334f5 holds" in capsys.readouterr().err
    assert [x.conversation.messages[-1].weight for x in disco.read_traces(tmp_path / "t")] == [None]
    (tmp_path / "t" / "in_jsonl-62e334f5").rename(tmp_path / "away")
    for said in ("Saved 1 episode", "already holds"):
        assert convert.main(line) == 0
        assert said in capsys.readouterr().err
        [trace] = disco.read_traces(tmp_path / "t")
        assert trace.conversation.messages[-1].weight == 0
