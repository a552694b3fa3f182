#!/usr/bin/env bash
# ./run.sh [FLAGS]       discovers a rule, evaluates it, prints a table and saves a plot
# ./run.sh test [ARGS]   runs the tests; ARGS go to pytest, and -m slow runs the long ones
# ./run.sh install       only sets up .venv, with every extra that this machine can use, and bubblewrap
# Each makes .venv and installs what it needs. PYTHON names the interpreter to make it from.
# DISCO_ACCELERATOR=cpu, cuda, cuda12 or tpu chooses JAX's build, in place of the hardware that is found.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv="$root/.venv"
python="$venv/bin/python"

fail() {
  echo "error: $1" >&2
  exit 1
}

make_venv() {
  local candidate
  for candidate in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      "$candidate" -m venv --clear "$venv" || fail "$candidate could not make $venv"
      # The pip that Python brings takes twice as long to install, but it will do.
      "$python" -m pip install --no-compile --upgrade pip >/dev/null 2>&1 || true
      return
    fi
    [[ -z ${PYTHON:-} ]] || fail "PYTHON=$PYTHON is not Python 3.11 or newer"
  done
  fail "Python 3.11 or newer is needed; set PYTHON to its path"
}

has_cuda() {
  compgen -G "$venv/lib/python*/site-packages/jax_cuda$1_plugin" >/dev/null
}

# CUDA 13 needs driver 580, and cards of compute capability 7.5.
runs_cuda13() {
  nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null |
    awk -F, '$1 + 0 < 580 || $2 + 0 < 7.5 { old = 1 } END { exit old || !NR }'
}

find_accelerator() {
  # JAX has these builds only for Linux. The PCI numbers are Google's, and those of its TPUs.
  if [[ $(uname -s) == Linux && $(nvidia-smi -L 2>/dev/null) == GPU* ]]; then
    if runs_cuda13 && ! has_cuda 12; then echo cuda; else echo cuda12; fi
  elif grep -qsE 'v00001AE0d000000(27|56|5E|62|63|6F|76)' /sys/bus/pci/devices/*/modalias; then
    echo tpu
  else
    echo cpu
  fi
}

# install core|extras: the pinned requirements, the accelerator's extra, and for "extras" all that
# are for no hardware. It does nothing if nothing has changed.
install() {
  local stamp="$venv/.installed-$1" wanted packages left_out="cuda cuda12 tpu"
  # These two bring CUDA 13, whose cuDNN and NCCL have the paths of CUDA 12's. Their tests skip.
  if [[ $accelerator == cuda12 ]] || has_cuda 12; then left_out+=" cards torch"; fi
  packages=$("$python" -c '
import sys, tomllib
path, kind, accelerator, left_out = sys.argv[1:]
with open(path, "rb") as file:
    for name, needs in tomllib.load(file)["project"]["optional-dependencies"].items():
        if name == accelerator or (kind == "extras" and name not in left_out.split()):
            print(*needs, sep="\n")
' "$root/pyproject.toml" "$1" "$accelerator" "$left_out")
  set --
  while IFS= read -r wanted; do set -- "$@" ${wanted:+"$wanted"}; done <<<"$packages"
  wanted=$(cat "$root/requirements.txt" && echo "$@")
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  echo "Installing into $venv, for $accelerator. This takes a minute or two, once." >&2
  # Compiling every module ahead would double the time, and most are never imported.
  if ! "$python" -m pip install --no-compile -r "$root/requirements.txt" "$@" >"$venv/install.log" 2>&1; then
    tail -n 20 "$venv/install.log" >&2
    fail "the installation failed; the whole log is $venv/install.log"
  fi
  # Those that are get compiled here, or PYTHONDONTWRITEBYTECODE would cost seconds at each start.
  (cd "$root" && PYTHONDONTWRITEBYTECODE='' "$python" -c '
import disco.__main__, disco._src.report.page, gymnax, orbax.checkpoint, tensorboard.summary')
  echo "$wanted" >"$stamp"
}

# A language model's commands run only under bubblewrap. This asks for no password.
install_sandbox() {
  [[ $(uname -s) == Linux ]] && ! command -v bwrap >/dev/null || return 0
  local apt=(apt-get -qq -y)
  [[ $EUID == 0 ]] || apt=(sudo -n "${apt[@]}")
  { "${apt[@]}" install bubblewrap || { "${apt[@]}" update && "${apt[@]}" install bubblewrap; }; } \
    >"$venv/sandbox.log" 2>&1 ||
    echo "warning: train_lm's shell and its tests need bubblewrap: sudo apt install bubblewrap" >&2
}

accelerator=${DISCO_ACCELERATOR:-$(find_accelerator)}
[[ $accelerator =~ ^(cpu|cuda|cuda12|tpu)$ ]] ||
  fail "DISCO_ACCELERATOR is cpu, cuda, cuda12 or tpu, not $accelerator"
if { [[ $accelerator == cuda ]] && has_cuda 12; } || { [[ $accelerator == cuda12 ]] && has_cuda 13; }; then
  fail "$venv has JAX for another CUDA than that of the extra $accelerator; delete it, and run this again"
fi
"$python" -c '' 2>/dev/null || make_venv
# Some tools make environments without pip.
"$python" -c 'import pip' 2>/dev/null || "$python" -m ensurepip >/dev/null || fail "$venv has no pip"

case "${1:-}" in
  install)
    install extras
    install_sandbox
    ;;
  test)
    shift
    install extras
    install_sandbox
    cd "$root"
    PYTHONDONTWRITEBYTECODE='' exec "$python" -m pytest -n 2 --dist loadfile --no-loadscope-reorder "$@"
    ;;
  *)
    install core
    PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" exec "$python" -m experiments.quickstart "$@"
    ;;
esac
