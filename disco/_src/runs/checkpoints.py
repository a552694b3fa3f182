"""Orbax checkpoints of a whole discovery, which load on any number of devices."""

import contextlib
import errno
import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp

from disco._src.core import trees
from disco._src.core.errors import InputError, describe, is_out_of_memory
from disco._src.core.packing import Packed
from disco._src.core.types import Tree
from disco._src.migrations.checkpoints import comparable_arrays
from disco._src.migrations.rules import upgraded_layout
from disco._src.runs import workdir
from disco._src.runtime.devices import SPLIT
from disco._src.storage.files import check_version, read_object, write_json

FORMAT_VERSION = 5
_KEPT = 2
_CHECKSUMS = "checksums.json"
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def latest_step(directory: Path, before: float = math.inf) -> int | None:
    """The newest whole checkpoint. Orbax gives one its number for a name only when it is whole."""
    names = (path.name for path in (directory / workdir.CHECKPOINTS).glob("*"))
    return max(
        (int(name) for name in names if name.isdecimal() and int(name) < before), default=None
    )


def has_layer(directory: Path, name: str) -> bool:
    """Whether a network in the newest checkpoint has a layer whose name holds `name`."""
    about = directory / workdir.CHECKPOINTS / str(latest_step(directory)) / "about" / "metadata"
    return about.is_file() and name.encode() in about.read_bytes()


class Checkpoints:
    """Checkpoints of states that have the `shapes` given, each marked with its devices.

    Every process must make the same calls. Leaving the `with` waits for the last write.
    """

    def __init__(self, directory: Path, shapes: Tree):
        import orbax.checkpoint as ocp  # It takes seconds, and most commands never need it.

        self._ocp, self._folder = ocp, (directory / workdir.CHECKPOINTS).resolve()
        self._shapes = shapes
        self._layout = {name: _fixed_shape(x) for name, x in _stored_arrays(shapes).items()}
        self._layout |= _packed_layouts(shapes)
        self._directory = directory
        options = ocp.CheckpointManagerOptions(
            max_to_keep=_KEPT,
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
        """Waits for the previous write, copies `state` off the devices, and writes it behind."""
        args, arrays = self._ocp.args, _stored_arrays(state)
        about = {"format_version": FORMAT_VERSION, "arrays": self._layout}
        content = args.Composite(state=args.PyTreeSave(arrays), about=args.JsonSave(about))
        with self._writing():
            self._manager.save(step, args=content)

    def restore(self, step: int) -> Tree:
        """The saved state, on this run's devices.

        A split axis is cut or filled with zeros to its new length, which changes only padding.
        """
        args, wanted = self._ocp.args, _stored_arrays(self._shapes)
        path = self._folder / str(step)
        about = self._read(step, about=args.JsonRestore())["about"]
        check_version(about.get("format_version"), FORMAT_VERSION, path)
        layout = upgraded_layout(about["arrays"], self._layout)
        names = comparable_arrays(self._layout | layout, about["format_version"], path)
        self._verify(step)
        wanted = {name: wanted[name] for name in names if name in wanted}
        for name in names:
            if (saved := layout.get(name)) != self._layout.get(name):
                raise InputError(
                    f"{path} does not fit this run: {name} is {saved} there and "
                    f"{self._layout.get(name)} here. Has an environment's or rule's code changed?"
                )
        how = {
            name: self._ocp.ArrayRestoreArgs(
                sharding=x.sharding, global_shape=x.shape, strict=False
            )
            for name, x in wanted.items()
        }
        content = args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
        arrays = self._read(step, state=content)["state"]
        leaves = [
            _restored(arrays.get(name), like)
            for name, like in trees.named_leaves(self._shapes, ".").items()
        ]
        return jax.tree.unflatten(jax.tree.structure(self._shapes), leaves)

    def _read(self, step: int, **items: Any) -> Any:
        try:
            return self._manager.restore(step, args=self._ocp.args.Composite(**items))
        except Exception as error:
            reason = f"{describe(error):.200}"
            if is_out_of_memory(error):
                raise MemoryError(reason) from error
            raise self._damaged(step, "cannot be read, and may be damaged", reason) from error

    def _add_checksums(self) -> None:
        """Orbax calls this once the arrays are written, and before it names the checkpoint."""
        for folder in self._folder.glob("*.orbax-checkpoint-tmp*"):
            write_json(folder / _CHECKSUMS, {"format_version": 1, **_checksums(folder)})

    def _verify(self, step: int) -> None:
        """Orbax does not check its arrays' bytes. A checkpoint without checksums passes."""
        if (path := self._folder / str(step) / _CHECKSUMS).exists():
            try:
                stored, found = read_object(path, 1), _checksums(path.parent)
            except InputError as error:
                raise self._damaged(step, "is damaged", str(error)) from error
            for name in (name for name in stored if stored[name] != found.get(name)):
                raise self._damaged(step, "is damaged", f"{name} is not as it was written")

    def _damaged(self, step: int, fault: str, reason: str) -> InputError:
        earlier = latest_step(self._directory, before=step)
        advice = f"move it away to resume from the one before, at meta-step {earlier}"
        if earlier is None:
            advice = "there is none before it, so restore a copy, or pass --overwrite"
        return InputError(f"the checkpoint {self._folder / str(step)} {fault} ({reason}); {advice}")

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


def _checksums(folder: Path) -> dict[str, str]:
    """Of the files that hold a checkpoint's arrays."""
    checksums = {}
    for path in filter(Path.is_file, folder.glob("state/**/*")):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        checksums[path.relative_to(folder).as_posix()] = digest
    return checksums


def _stored_arrays(state: Tree) -> dict[str, Any]:
    """Orbax refuses empty arrays, and cannot resize random keys, so those become plain numbers."""

    def plain(x: Any) -> Any:
        if not trees.is_key(x):
            return x
        if isinstance(x, jax.ShapeDtypeStruct):
            return jax.eval_shape(jax.random.key_data, x).update(sharding=x.sharding)
        return jax.random.key_data(x)

    return {name: plain(x) for name, x in trees.named_leaves(state, ".").items() if x.size}


def _packed_layouts(state: Tree) -> dict[str, str]:
    """What each packed vector holds, in order. Its length alone would not show a change in that."""
    layouts = {}
    for path, node in jax.tree.leaves_with_path(state, lambda node: isinstance(node, Packed)):
        if isinstance(node, Packed):
            parts = trees.named_leaves(node.shapes()).items()
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            layouts[name] = " ".join(f"{part}{list(like.shape)}" for part, like in parts)
    return layouts


def _restored(stored: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    if stored is None:
        return jnp.zeros(like.shape, like.dtype, device=like.sharding)
    return jax.random.wrap_key_data(stored) if trees.is_key(like) else stored


def _fixed_shape(array: Any) -> str:
    """The type and the shape, without the length that depends on the number of devices."""
    split = tuple(array.sharding.spec)[:1] == tuple(SPLIT)
    return f"{array.dtype}{list(array.shape[1:] if split else array.shape)}"
