"""A whole run of a tiny model in an environment with the tools `left` and `right`."""

from pathlib import Path

from tiny_models import write_model, write_rows

import disco
from disco.__main__ import main

# As Qwen's, but short.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }},{% endfor %}"
    "{% for m in messages %}<|{{ 'user' if m.role == 'tool' else m.role }}|>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|end|>{% endfor %}<|assistant|>"
)
TOOLS = [{"type": "function", "function": {"name": x}} for x in ("left", "right")]


def chat(door):
    call = {"role": "assistant", "tool_calls": [{"name": door, "arguments": {}}]}
    after = [{"role": "tool", "content": "open"}, {"role": "assistant", "content": "ok"}]
    return {"messages": [{"role": "user", "content": "Go."}, call, *after], "tools": TOOLS}


def assert_learns_to_go_right(environment):
    """It first imitates chats that mostly go left. The environment says "Go.", and right pays."""
    write_model(Path("base"), num_hidden_layers=2)
    Path("base/chat_template.jinja").write_text(TEMPLATE)
    write_rows("chats.jsonl", *map(chat, ["left", "left", "right"]))
    config = {
        "model": {"name": "base", "lora_rank": 0, "trained_layers": None},
        "tasks": {"environment": environment, "test_size": 2},
        "episodes": {"max_turns": 2, "max_turn_tokens": 64},
        "warmup": {"data": "chats.jsonl", "steps": 60, "batch_size": 3, "learning_rate": 0.02},
        "steps": 6,
        "num_groups": 1,
        "learning_rate": 0.001,
    }
    records = disco.train_lm(config, "run", writers="none")
    assert [(x["score"], x["held_out"]) for x in records] == [(0, True), (1, True)]
    assert main(["view", "run/traces", "--output=page.html"]) == 0
    assert '"calls":[{"call":"right","reply":"open"' in Path("page.html").read_text("utf-8")
