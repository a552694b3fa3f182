"""A command's flags are the fields of a class. These are the ones that commands share."""

import contextlib
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic

from disco._src.core.errors import InputError
from disco._src.core.paths import user_path
from disco._src.core.settings import Count, Settings, Size, merge, parse_value
from disco._src.runs.config import load_config
from disco._src.runs.writers import DEFAULT_WRITERS, check_writers
from disco._src.runtime.gpu import cards
from disco._src.traces.selection import Selection

SettingsT = TypeVar("SettingsT", bound=Settings)
RUN_OPTIONS = ("overwrite", "writers", "checkpoint_seconds", "profile", "keep_results")


class Flags(Settings):
    """The string under each field is its help text. A tuple's flag may be repeated."""

    # Neither is a flag: the arguments without dashes, and each `--config.KEY=VALUE` by KEY.
    operands: tuple[str, ...] = pydantic.Field((), exclude=True)
    overrides: dict[str, str] = pydantic.Field({}, exclude=True)

    def required(self, name: str) -> Any:
        if not getattr(self, name):
            raise InputError(f"--{name} is required; see --help")
        return getattr(self, name)

    def path(self, name: str) -> Path:
        return user_path(self.required(name))

    def optional_path(self, name: str) -> Path | None:
        return None if getattr(self, name) is None else self.path(name)

    def sources(self, what: str, only_one: bool = False) -> tuple[str, ...]:
        if not self.operands or (only_one and len(self.operands) > 1):
            raise InputError(f"give {what}; see --help")
        return self.operands

    def pick(self, *names: str) -> dict[str, Any]:
        """As keyword arguments."""
        return {name: getattr(self, name) for name in names}


class ConfigFlags(Flags):
    config: str | None = None
    """A Python file with get_config(), a JSON file, or a bundled config's name."""
    allow_import: bool = False
    """Import the code that a stored file names. Only for files that you trust."""

    def settings(self, kind: type[SettingsT]) -> SettingsT:
        return kind.from_dict(merge(kind.defaults(), load_config(self.config, self.overrides)))


class RunFlags(ConfigFlags):
    workdir: str | None = None
    """The directory to write to."""
    overwrite: bool = False
    """Start afresh, replacing the results there."""
    keep_results: bool = False
    """Go on from the results there although the code has changed, as to mend a crash."""
    checkpoint_seconds: float = pydantic.Field(300, ge=0, allow_inf_nan=True)
    """Time between checkpoints. A stop has one too, and so does each validation of a discovery."""
    profile: bool = False
    """Also write profile.json.gz, a trace of a little of the work, for ui.perfetto.dev."""
    writers: Annotated[tuple[str, ...], pydantic.AfterValidator(check_writers)] = DEFAULT_WRITERS
    """Where metrics also go: any of tensorboard, wandb and mlflow, or none."""


class ProcessFlags(Flags):
    distributed: bool = False
    """Join the other processes of a Slurm job or a TPU pod, which JAX finds itself."""
    coordinator: str | None = None
    """Or join them by hand: HOST:PORT of process 0, which listens on that address."""
    num_processes: Size | None = None
    """With --coordinator: how many."""
    process_id: Count | None = None
    """With --coordinator: this one."""
    local_device_ids: str | None = None
    """The GPUs that this process takes, as in 0,1, where several processes share a machine."""


class DryRunFlags(Flags):
    dry_run: bool = False
    """Compile, print what the run would take, and stop."""
    card: str | None = pydantic.Field(
        None,
        description=f"With --dry_run: compile for a GPU that is not here, one of "
        f"{', '.join(cards.CARDS)}. It needs the extra `cards`.",
    )
    num_cards: int = pydantic.Field(1, ge=1, le=1024)
    """With --card: how many."""

    def hardware(self) -> contextlib.AbstractContextManager[object]:
        """Whatever is to be compiled for the cards must be made inside this."""
        if self.card is None:
            if self.num_cards > 1:
                raise InputError("--num_cards needs --card, as in --card=h100")
            return contextlib.nullcontext()
        if not self.dry_run:
            raise InputError("--card needs --dry_run; a real run takes the devices that it finds")
        return cards.absent(self.card.lower(), self.num_cards)


class TraceFlags(Flags):
    training_step: str = "all"
    """Take the traces from this step of training; or `last`, for each agent's latest; or `all`."""
    rewarded_only: bool = False
    """Take only episodes with a return above 0."""

    def selection(self, directories: tuple[str, ...]) -> Selection:
        step = parse_value(self.training_step.lower())
        if isinstance(step, float) and step.is_integer():
            step = int(step)
        if step not in ("last", "all") and not (type(step) is int and step >= 0):
            raise InputError(f"--training_step = {step!r}: should be a valid integer, last or all")
        return Selection(directories, step, self.rewarded_only)
