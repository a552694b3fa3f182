"""Times one step of GRPO on a language model beside TRL's GRPOTrainer. The two take turns.

  python -m benchmarks.trl_step

Both have the model, adapter, prompts and batch of configs/shell.py. Every completion is one turn
of the same length, sampled from the pretrained model, and no command is run.
"""

import statistics
import tempfile
import time
from typing import Any

from absl import flags

from benchmarks import command, pages
from benchmarks.sides import language
from disco._src.language.llama import PROJECTIONS
from disco._src.language.run.language_run import LanguageRun
from disco._src.runs.process import prepare_process
from disco._src.runtime import allocator

_REPEATS = flags.DEFINE_integer("repeats", 3, "Timed steps of each side.", 1)
_TOKENS = flags.DEFINE_integer("tokens", 24, "Of each completion.", 1)
_DTYPES = flags.DEFINE_list("dtypes", ["float32", "bfloat16"], "Of the frozen weights.")
_UNTIMED = 2  # Steps, in which ours compiles.


def _lengths(completions: Any, **_: Any) -> list[float | None]:
    return [len(completion[0]["content"]) for completion in completions]


def seconds_of_both(dtype: str) -> tuple[list[float], list[float]]:
    import datasets
    import peft
    import transformers
    import trl

    changes = {"model.dtype": dtype, **language.one_turn(_TOKENS.value)}
    (run := LanguageRun("shell", changes, False)).load()
    config, model = run.config, run.model
    tasks = language.tasks_of(run)
    take = language.our_step(run, tasks, _TOKENS.value)
    ours: list[float] = []
    theirs: list[float] = []

    class TakingTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            start = time.perf_counter()
            take()
            self.start = time.perf_counter()
            ours.append(self.start - start)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            theirs.append(time.perf_counter() - self.start)
            command.say(f"{dtype}: ours {ours[-1]:.1f} s, TRL {theirs[-1]:.1f} s")

    system = {"role": "system", "content": config.episodes.system}
    prompts = [[system, {"role": "user", "content": task.text}] for task in tasks]
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.GRPOConfig(
            folder,
            max_steps=_UNTIMED + _REPEATS.value,
            per_device_train_batch_size=config.num_groups * config.group_size,
            num_generations=config.group_size,
            max_completion_length=_TOKENS.value,
            generation_kwargs={"min_new_tokens": _TOKENS.value},
            loss_type="grpo",
            learning_rate=config.learning_rate,
            model_init_kwargs={"dtype": dtype},
            bf16=dtype == "bfloat16",
            use_cpu=True,
            gradient_checkpointing=False,  # Its default recomputes, which is slower.
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        adapter = peft.LoraConfig(
            r=config.model.lora_rank,
            lora_alpha=int(config.model.lora_alpha),
            target_modules=list(PROJECTIONS),
            layers_to_transform=list(range(model.lowest_trained, model.depth)),
            task_type="CAUSAL_LM",
        )
        trl.GRPOTrainer(
            config.model.name,
            _lengths,
            settings,
            datasets.Dataset.from_dict({"prompt": prompts}),
            peft_config=adapter,
            callbacks=[TakingTurns()],
        ).train()
    return ours[_UNTIMED:], theirs[_UNTIMED:]


def main() -> None:
    prepare_process()
    allocator.choose_arenas(shared=True)
    rows = []
    for dtype in _DTYPES.value:
        ours, theirs = seconds_of_both(dtype)
        ratio = statistics.median(theirs) / statistics.median(ours)
        times = {"ours, seconds": command.spread(ours), "TRL, seconds": command.spread(theirs)}
        rows.append({"weights": dtype, **times, "ours is faster by": f"{ratio:.1f}×"})
    print(table := f"{pages.markdown(rows)}\n\nOn {command.hardware()}.")
    pages.rewrite(pages.PERFORMANCE, {"trl": table})


if __name__ == "__main__":
    command.run(main)
