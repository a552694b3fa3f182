"""Orbax checkpoints of a whole discovery, which load on any number of devices."""

import contextlib
import dataclasses
import errno
import functools
import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core import trees
from disco._src.core.errors import InputError, describe, is_out_of_memory
from disco._src.core.packing import Packed
from disco._src.core.types import Tree
from disco._src.migrations import checkpoints as migrations
from disco._src.migrations.rules import upgraded_layout
from disco._src.runs import workdir
from disco._src.storage.archives import read_arrays
from disco._src.storage.files import MAX_RECORDS_BYTES, check_version, read_object, write_json
from disco._src.storage.rows import Rows

FORMAT_VERSION = 6
_KEPT = 2
_CHECKSUMS = "checksums.json"
_ROWS = "rows"  # The folder of their files.
_HEADER_BYTES = 4096  # The most that an array's header takes in one of those.
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def kept_steps(directory: Path) -> list[int]:
    """Of the whole checkpoints. Orbax gives one its number for a name only when it is whole."""
    names = (path.name for path in (directory / workdir.CHECKPOINTS).glob("*"))
    return sorted(int(name) for name in names if name.isdecimal())


def latest_step(directory: Path, before: float = math.inf) -> int | None:
    return max((step for step in kept_steps(directory) if step < before), default=None)


def has_layer(directory: Path, name: str) -> bool:
    """Whether a network in the newest checkpoint has a layer whose name holds `name`."""
    about = directory / workdir.CHECKPOINTS / str(latest_step(directory)) / "about" / "metadata"
    return about.is_file() and name.encode() in about.read_bytes()


class Checkpoints:
    """Checkpoints of states that have the `shapes` given, each marked with its devices.

    A state may also hold `Rows`. Every process must make the same calls. Leaving the `with`
    waits for the last write. The newest two are kept, and those at multiples of `keep_every`.
    """

    def __init__(self, directory: Path, shapes: Tree, keep_every: int | None = None):
        import orbax.checkpoint as ocp  # It takes seconds, and most commands never need it.

        self._ocp = ocp
        self._folder = (directory / workdir.CHECKPOINTS).resolve()
        self._shapes = shapes
        options = ocp.CheckpointManagerOptions(
            max_to_keep=_KEPT,
            keep_period=keep_every,
            cleanup_tmp_directories=True,
            async_options=ocp.AsyncOptions(post_finalization_callback=self._add_checksums),
        )
        with self._writing():
            self._manager = ocp.CheckpointManager(self._folder, options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._writing():
            self._manager.close()

    def save(self, step: int, state: Tree) -> None:
        """Waits for the previous write, copies `state` to the host, and writes it behind."""
        from disco._src.storage import row_files

        if not self._manager.should_save(step):  # It has that step already.
            return
        args = self._ocp.args
        about = {"format_version": FORMAT_VERSION, "arrays": _layout(self._shapes)}
        # Orbax would compile a program for each device's slice of an array that all of them hold.
        arrays = {
            name: np.array(x) if x.is_fully_replicated else x
            for name, x in _stored_arrays(state).items()
        }
        content = {"state": args.PyTreeSave(arrays), "about": args.JsonSave(about)}
        with self._writing():
            self._manager.wait_until_finished()  # So that the host holds one copy at a time.
            if every := {name: rows for name, rows in _rows(state).items() if rows.count}:
                files = {
                    _row_file(name, number): trees.named_leaves(rows.get(number), ".")
                    for name, rows in every.items()
                    for number in rows.numbers
                }
                content[_ROWS] = row_files.Save(files)
            self._manager.save(step, args=args.Composite(**content))

    def restore(self, step: int) -> Tree:
        """The saved state, on this run's devices."""
        return Checkpoint(self._folder / str(step)).restore(self._shapes)

    def _add_checksums(self) -> None:
        """Orbax calls this once the arrays are written, and before it names the checkpoint."""
        for folder in self._folder.glob("*.orbax-checkpoint-tmp*"):
            write_json(folder / _CHECKSUMS, {"format_version": 1, **_checksums(folder)})

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # TensorStore reports the system's error only as text.
            known = (os.strerror(code) for code in _DISK_ERRORS if os.strerror(code) in str(error))
            raise OSError(
                f"cannot write a checkpoint in {self._folder}: {next(known, describe(error))}; "
                "the earlier ones are whole, and the same command resumes from them"
            ) from error


class Checkpoint:
    """The one at `path`, to be read. Nothing there is changed, so its run may be going on."""

    def __init__(self, path: Path):
        import orbax.checkpoint as ocp

        self._ocp = ocp
        self._path = path = path.resolve()
        about = self._read(about=ocp.args.JsonRestore())["about"]
        check_version(about.get("format_version"), FORMAT_VERSION, path)
        self._version = about["format_version"]
        self.layout: dict[str, str] = about["arrays"]  # The type and shape of each, by name.

    def has_rows(self, name: str) -> bool:
        """Whether it holds any row of the Rows at this place in the state."""
        if self._version < migrations.ROWS_SINCE:
            return any(key.startswith(f"{name}.") for key in self.layout)
        return any((self._path / _ROWS).glob(f"{name}.*.npz"))

    def restore(
        self,
        shapes: Tree,
        unwanted: tuple[str, ...] = (),
        advice: str = "Has an environment's or rule's code changed?",
    ) -> Tree:
        """The saved state, on the devices that `shapes` name. Rows that it lacks are left out.

        It must hold nothing else but arrays whose names start with one of the `unwanted`.
        """
        names = self._comparable(_layout(shapes), unwanted, advice)
        self._verify()
        wanted = {name: x for name, x in _stored_arrays(shapes).items() if name in names}
        how: dict[str, Any] = {
            name: self._ocp.ArrayRestoreArgs(
                sharding=x.sharding, global_shape=x.shape, strict=False
            )
            for name, x in wanted.items()
        }
        if self._version < migrations.ROWS_SINCE:
            held = {name: rows for name, rows in _rows(shapes).items() if rows.count}
            whole = _row_arrays(held).keys() & names
            how |= dict.fromkeys(whole, self._ocp.RestoreArgs(restore_type=np.ndarray))
            wanted |= dict.fromkeys(whole, 0)
        content = self._ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
        arrays = self._read(state=content)["state"]
        leaves = [
            self._rows(name, like, arrays)
            if isinstance(like, Rows)
            else _placed(name, like, arrays)
            for name, like in trees.named_leaves(shapes, ".").items()
        ]
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    def _comparable(self, here: dict[str, str], unwanted: tuple[str, ...], advice: str) -> set[str]:
        """The names of the arrays to read, which must be alike on both sides."""
        there = {name: x for name, x in self.layout.items() if not name.startswith(unwanted)}
        there = upgraded_layout(there, here)
        names = migrations.comparable_arrays(here | there, self._version, self._path)
        for name in names:
            if there.get(name) != here.get(name):
                raise InputError(
                    f"{self._path} does not fit this run: {name} is {there.get(name, 'missing')} "
                    f"there and {here.get(name, 'missing')} here. {advice}"
                )
        return set(names)

    def _rows(self, name: str, rows: Rows, arrays: dict[str, Any]) -> Rows:
        shapes = trees.named_leaves(rows.like, ".")
        older = {key: arrays[f"{name}.{key}"] for key in shapes if f"{name}.{key}" in arrays}
        path = functools.partial(_row_path, self._path, name)

        def get(number: int) -> Tree:
            if older:
                found = {key: x[number] for key, x in older.items()}
            else:
                limit = trees.num_bytes(shapes) + _HEADER_BYTES * len(shapes)
                found = read_arrays(path(number), limit)
            # NumPy's files hold bfloat16 as bare bytes.
            leaves = [
                migrations.cut(found[key], x.shape).view(x.dtype)
                if key in found
                else np.zeros(x.shape, x.dtype)
                for key, x in shapes.items()
            ]
            return jax.tree.unflatten(jax.tree.structure(rows.like), leaves)

        count = min(map(len, older.values()), default=0)
        numbers = [x for x in rows.numbers if x < count or path(x).exists()]
        return dataclasses.replace(rows, numbers=numbers, get=get)

    def _read(self, **items: Any) -> Any:
        ocp = self._ocp
        try:
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
                return reader.restore(self._path, args=ocp.args.Composite(**items))
        except Exception as error:
            reason = f"{describe(error):.200}"
            if is_out_of_memory(error):
                raise MemoryError(reason) from error
            raise self._damaged("cannot be read, and may be damaged", reason) from error

    def _verify(self) -> None:
        """Orbax does not check its arrays' bytes. An older checkpoint without checksums passes."""
        if (path := self._path / _CHECKSUMS).exists():
            try:
                stored = read_object(path, 1, MAX_RECORDS_BYTES)
                found = _checksums(self._path)
            except InputError as error:
                raise self._damaged("is damaged", str(error)) from error
            for name in (name for name in stored if stored[name] != found.get(name)):
                raise self._damaged("is damaged", f"{name} is not as it was written")

    def _damaged(self, fault: str, reason: str) -> InputError:
        earlier = latest_step(self._path.parents[1], before=int(self._path.name))
        advice = f"move it away to resume from the one before, at meta-step {earlier}"
        if earlier is None:
            advice = "there is none before it, so restore a copy, or pass --overwrite"
        return InputError(f"the checkpoint {self._path} {fault} ({reason}); {advice}")


def _row_file(name: str, number: int) -> str:
    return f"{name}.{number}.npz"


def _row_path(checkpoint: Path, name: str, number: int) -> Path:
    return checkpoint / _ROWS / _row_file(name, number)


def _checksums(folder: Path) -> dict[str, str]:
    """Of the files that hold a checkpoint's arrays."""
    checksums = {}
    for path in filter(Path.is_file, [*folder.glob("state/**/*"), *folder.glob(f"{_ROWS}/*")]):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        checksums[path.relative_to(folder).as_posix()] = digest
    return checksums


def _rows(state: Tree) -> dict[str, Rows]:
    return {name: x for name, x in trees.named_leaves(state, ".").items() if isinstance(x, Rows)}


def _row_arrays(state: Tree) -> dict[str, Any]:
    """The shapes of one row's arrays, for each of the Rows."""
    rows = {name: x.like for name, x in _rows(state).items()}
    return {name: x for name, x in trees.named_leaves(rows, ".").items() if x.size}


def _stored_arrays(state: Tree) -> dict[str, Any]:
    """All but the Rows. Orbax refuses empty arrays, and random keys become plain numbers."""

    def plain(x: Any) -> Any:
        if not trees.is_key(x):
            return x
        if isinstance(x, jax.ShapeDtypeStruct):
            return jax.eval_shape(jax.random.key_data, x).update(sharding=x.sharding)
        return jax.random.key_data(x)

    leaves = trees.named_leaves(state, ".").items()
    return {name: plain(x) for name, x in leaves if not isinstance(x, Rows) and x.size}


def _layout(shapes: Tree) -> dict[str, str]:
    """Each array's type and shape, and what each packed vector holds, in order.

    A vector's length alone would not show a change in that.
    """
    arrays = _stored_arrays(shapes) | _row_arrays(shapes)
    layout = {name: f"{x.dtype}{list(x.shape)}" for name, x in arrays.items()}
    opened = jax.tree.map(lambda x: x.like if isinstance(x, Rows) else x, shapes)
    for path, node in jax.tree.leaves_with_path(opened, lambda node: isinstance(node, Packed)):
        if isinstance(node, Packed):
            parts = trees.named_leaves(node.shapes()).items()
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            layout[name] = " ".join(f"{part}{list(like.shape)}" for part, like in parts)
    return layout


def _placed(name: str, like: jax.ShapeDtypeStruct, arrays: dict[str, Any]) -> jax.Array:
    if name not in arrays:
        return jnp.zeros(like.shape, like.dtype, device=like.sharding)
    return jax.random.wrap_key_data(arrays[name]) if trees.is_key(like) else arrays[name]
