#!/usr/bin/env bash
# Runs tests against a build of the native code with GCC's sanitizers: sanitize.sh VENV/bin SANITIZERS PYTEST_ARGUMENTS...
set -euo pipefail
export PATH="$(realpath "$1"):$PATH"
sanitizers=$2
shift 2
build=build/sanitize-${sanitizers//,/-}

cmake -S . -B "$build" -G Ninja --log-level=WARNING -DCONSTRAIN_SANITIZE="$sanitizers" \
  -DPython_EXECUTABLE="$(command -v python)" -Dnanobind_DIR="$(python -m nanobind --cmake_dir)"
cmake --build "$build" -- --quiet

# Python is not built with the sanitizer, so its runtime is preloaded, and libstdc++ for it to intercept exceptions.
runtime=$([ "$sanitizers" = thread ] && echo libtsan.so || echo libasan.so)
preload="$(c++ -print-file-name="$runtime") $(c++ -print-file-name=libstdc++.so)"
# The interpreter never frees what it holds at exit. ThreadSanitizer needs addresses that are not randomised.
setarch --addr-no-randomize env LD_PRELOAD="$preload" ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1 \
  OMP_NUM_THREADS=1 python - "$build" "$@" <<'PYTHON'
import importlib.util
import sys
from pathlib import Path

import pytest

for name in ("constrain.native._engine", "constrain.runtime.kernels._kernels"):
    (path,) = Path(sys.argv[1]).glob(name.rpartition(".")[2] + ".*.so")
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
sys.exit(pytest.main(["--quiet", "--capture=sys", "-m", "not model", *sys.argv[2:]]))
PYTHON
