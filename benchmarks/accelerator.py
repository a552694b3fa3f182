"""Checks and times what a user does on the first day with an accelerator.

  python -m benchmarks.accelerator [--peer=PATH] [--only=NAME] [--minutes=9.5]

Each part has a process of its own, which is ended once it has used its share of the time that is
left. What it had measured is kept, and a part that fails stops no other. The table goes into the
page, in place of an earlier one for the same kind of device. A CPU gets small sizes.
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

import jax
from absl import flags

from benchmarks import command, comparing, pages
from benchmarks.sides import process
from benchmarks.sides.first_day import PARTS, Row, Setting
from disco._src.core.errors import InputError, describe
from disco._src.runtime import compilation
from disco._src.storage.files import write_json

_MARK = "<!-- accelerator -->\n"
# The unit of every population, and the steps of a lifetime.
_TINY_SIZES = 2, 64
_CPU_SIZES = 4, 16_384
_ACCELERATOR_SIZES = 256, 262_144

_MINUTES = flags.DEFINE_float("minutes", 9.5, "It ends within this time.", 0)
_PAGE = flags.DEFINE_string("page", str(pages.PERFORMANCE), "Where the table goes.")
_TINY = flags.DEFINE_bool("tiny", False, "The least that runs every part. It measures nothing.")
_MODEL = flags.DEFINE_string("model", None, "A language model, in place of the shell config's.")
_PART = flags.DEFINE_string("part", None, "For a part's own process: its name.")
_FOLDER = flags.DEFINE_string("folder", None, "For a part's own process: where it reports.")


def in_own_process(name: str, folder: Path, seconds: float) -> tuple[list[Row], bool]:
    """The part's rows, and whether it came to its end."""
    command.say(f"{name}: at most {seconds:.0f} s")
    own = [f"--part={name}", f"--folder={folder}"]
    status = process.run_within(
        [sys.executable, "-m", "benchmarks.accelerator", *own, *sys.argv[1:]], seconds
    )
    path = folder / f"{name}.json"
    report = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {"rows": []}
    rows = [(what, result) for what, result in report["rows"]]
    if status is None:
        rows.append((f"`--only={name}`", f"ended after {seconds:.0f} s, unfinished"))
    elif status:
        rows.append((f"`--only={name}`", f"failed: {report.get('error', f'status {status}')}"))
    return rows, status == 0


def run_part(name: str, folder: Path) -> None:
    """In its own process. Nothing compiled is kept, so that every run starts alike."""
    if name == "hardware":
        device = jax.devices()[0]
        kind = "CPU" if device.platform == "cpu" else device.device_kind
        write_json(folder / "hardware.json", {"rows": [(kind, command.hardware())]})
        return
    [(kind, _)] = json.loads((folder / "hardware.json").read_text(encoding="utf-8"))["rows"]
    sizes = _TINY_SIZES if _TINY.value else _CPU_SIZES if kind == "CPU" else _ACCELERATOR_SIZES
    setting = Setting(*sizes, _TINY.value, comparing.checkout(), _MODEL.value)
    if not PARTS[name].has_sides:
        compilation.prepare_process(None)
    rows = []
    try:
        for row in PARTS[name].measure(setting):
            rows.append(row)
            write_json(folder / f"{name}.json", {"rows": rows})
    except Exception as error:
        reason = " ".join(describe(error).replace("|", " ").split())
        write_json(folder / f"{name}.json", {"rows": rows, "error": f"{reason:.200}"})
        raise


def write(page: Path, device: str, section: str) -> None:
    """Keeps the sections of other kinds of device."""
    old = page.read_text(encoding="utf-8").partition(_MARK)[2].partition("<!-- end -->")[0]
    others = [
        x for x in re.split(r"(?m)^(?=### )", old) if x and not x.startswith(f"### {device}\n")
    ]
    pages.rewrite(page, {"accelerator": "".join([*others, f"### {device}\n\n{section}\n"])})


def main() -> None:
    if _PART.value:
        return run_part(_PART.value, Path(_FOLDER.value or ""))
    deadline = time.monotonic() + 60 * _MINUTES.value
    page = Path(_PAGE.value).expanduser()
    if _MARK not in page.read_text(encoding="utf-8"):
        raise InputError(f"{page} has no line {_MARK.strip()} to write after")
    names = comparing.chosen(PARTS)
    shares = {name: PARTS[name].share for name in names}
    if comparing.checkout() is None and "release" in shares:
        shares["release"] = 1

    rows: list[Row] = []
    unfinished = []
    with tempfile.TemporaryDirectory() as folder:
        found, has_ended = in_own_process("hardware", Path(folder), deadline - time.monotonic())
        if not has_ended:
            raise InputError(f"JAX did not start: {found[-1][1]}")
        [(device, hardware)] = found
        for name in names:
            share = shares[name] / sum(shares.values())
            found, has_ended = in_own_process(
                name, Path(folder), share * (deadline - time.monotonic())
            )
            del shares[name]
            rows += found
            unfinished += [name] * (not has_ended)

    table = pages.markdown([{"work": what, "result": result} for what, result in rows])
    section = f"{table}\n\nRun on {hardware}."
    write(page, device, section)
    print(f"{section}\nSaved in {page}.")
    if unfinished:
        raise InputError(
            f"these did not end: {', '.join(unfinished)}; --only gives one all the time"
        )


if __name__ == "__main__":
    command.run(main)
