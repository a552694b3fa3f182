"""Times one step of GRPO on a language model beside TRL's GRPOTrainer. The two take turns.

  python -m benchmarks.trl_step

Both have the model, adapter and prompts of configs/shell.py. Every completion is one turn of the
same length, sampled from the pretrained model, and no command is run.
"""

import resource
import statistics
import sys
import tempfile
import time
from typing import Any

from absl import flags

from benchmarks import command, pages
from benchmarks.sides import language, process
from benchmarks.sides.lifetimes import Timed
from disco._src.language.llama import PROJECTIONS
from disco._src.language.run.language_run import LanguageRun
from disco._src.runtime import allocator

_REPEATS = flags.DEFINE_integer("repeats", 3, "Timed steps of each side.", 1)
_DTYPES = flags.DEFINE_list("dtypes", ["float32", "bfloat16"], "Of the frozen weights.")
BATCHES = ((9, 24), (1, 256))  # Groups of eight, and the tokens of each completion.
_UNTIMED = 2  # Steps, in which ours compiles.


class Side:
    """`ours` and `theirs` give the work. A process takes only one, so its memory is that one's."""

    def __init__(self, dtype: str, groups: int, tokens: int):
        changes = {"model.dtype": dtype, "num_groups": groups, **language.one_turn(tokens)}
        self._run, self._tokens = LanguageRun("shell", changes, False), tokens
        self._tasks = language.tasks_of(self._run)

    def ours(self) -> Timed:
        allocator.choose_arenas(shared=True)
        self._run.load()
        return Timed(language.our_step(self._run, self._tasks, self._tokens))

    def theirs(self) -> Timed:
        return _TrlStep(self._run.config, [task.text for task in self._tasks], self._tokens)

    def peak_gigabytes(self) -> float:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def _lengths(completions: Any, **_: Any) -> list[float | None]:
    return [len(completion[0]["content"]) for completion in completions]


class _TrlStep(Timed):
    """Its time leaves out what `train` sets up."""

    def __init__(self, config: Any, questions: list[str], tokens: int):
        import datasets
        import peft
        import transformers
        import trl

        dtype, times = config.model.dtype, list[float]()
        self._times, self._folder = times, tempfile.TemporaryDirectory()

        class Clock(transformers.TrainerCallback):
            def on_step_begin(self, *_: Any, **__: Any) -> None:
                times.append(time.perf_counter())

            on_step_end = on_step_begin

        settings = trl.GRPOConfig(
            self._folder.name,
            max_steps=1,
            per_device_train_batch_size=config.num_groups * config.group_size,
            num_generations=config.group_size,
            max_completion_length=tokens,
            generation_kwargs={"min_new_tokens": tokens},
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
        depth = transformers.AutoConfig.from_pretrained(config.model.name).num_hidden_layers
        adapter = peft.LoraConfig(
            r=config.model.lora_rank,
            lora_alpha=int(config.model.lora_alpha),
            target_modules=list(PROJECTIONS),
            layers_to_transform=list(range(depth))[-(config.model.trained_layers or depth) :],
            task_type="CAUSAL_LM",
        )
        system = {"role": "system", "content": config.episodes.system}
        prompts = [[system, {"role": "user", "content": x}] for x in questions]
        trainer = trl.GRPOTrainer(
            config.model.name,
            _lengths,
            settings,
            datasets.Dataset.from_dict({"prompt": prompts}),
            peft_config=adapter,
            callbacks=[Clock()],
        )
        super().__init__(trainer.train)

    def run(self) -> float:
        super().run()
        return self._times[-1] - self._times[-2]


def measure(dtype: str, groups: int, tokens: int) -> dict[str, str]:
    command.say(f"Timing {groups} groups of {tokens} tokens, in {dtype}")
    with (
        process.started(Side, dtype, groups, tokens, ours=True) as we,
        process.started(Side, dtype, groups, tokens, ours=False) as they,
    ):
        we.prepare("ours")
        they.prepare("theirs")
        ours, theirs = process.alternate([we, they], _REPEATS.value, _UNTIMED)
        peaks = [x.call("peak_gigabytes") for x in (we, they)]
    return {
        "weights": dtype,
        "completions": f"{groups * 8} of {tokens} tokens",
        "ours, seconds": command.spread(ours),
        "TRL, seconds": command.spread(theirs),
        "ours is faster by": f"{statistics.median(theirs) / statistics.median(ours):.1f}×",
        "ours, GB": f"{peaks[0]:.1f}",
        "TRL, GB": f"{peaks[1]:.1f}",
    }


def main() -> None:
    rows = [measure(dtype, *batch) for dtype in _DTYPES.value for batch in BATCHES]
    print(table := f"{pages.markdown(rows)}\n\nOn {command.hardware()}.")
    pages.rewrite(pages.PERFORMANCE, {"trl": table})


if __name__ == "__main__":
    command.run(main)
