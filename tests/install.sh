#!/usr/bin/env bash
# Installs the last commit as users do, outside the checkout, and uses it: from a wheel that is built from the
# sdist, and from a git URL. It also runs cibuildwheel's test command on that wheel.
#
#   tests/install.sh [PYTHON [TORCH]]    TORCH is a requirement to install first, such as torch==2.13.0.
set -euo pipefail
python=${1:-python3}
torch=${2:-}
model=HuggingFaceTB/SmolLM2-135M-Instruct

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$(git -C "$(dirname "$0")" rev-parse --show-toplevel)" "$work/clone"
cd "$work"
unset PYTHONPATH

# Makes the environment $1, and installs the other arguments in it.
install() {
  echo "== $*"
  "$python" -m venv "$1"
  "$1/bin/pip" install --quiet --no-compile "${@:2}"
}

# The command must fail, and say $1.
refused() {
  if "${@:2}" > refusal.log 2>&1 || ! grep -F -- "$1" refusal.log; then
    cat refusal.log
    echo "expected a failure that says: $1"
    return 1
  fi
}

use() {
  "$1/bin/python" - <<'END'
from importlib.metadata import files

from constrain import grammars

shipped = {str(file) for file in files("constrain-lm")}
modules = [name.partition(".")[0] for name in shipped if name.endswith((".so", ".pyd"))]
assert len(modules) == 2, modules
assert {"constrain/py.typed", *(f"{module}.pyi" for module in modules)} <= shipped
assert not [name for name in shipped if name.endswith((".cpp", ".hpp")) or name.startswith(("tests", "bench"))]
for name in grammars.NAMES:
    parameters, accept, reject = grammars.samples(name)
    grammar = grammars.load(name, **parameters)
    assert all(map(grammar.match, accept)) and not any(map(grammar.match, reject)), name
END
  "$1/bin/constrain" audit recall --model $model --precisions fp32 --limit 2 --entries 3 --out "$1/audit"
  test -s "$1/audit/report.html"
}

setting() {
  tools/bin/python -c '
import sys, tomllib
value = tomllib.load(open("clone/pyproject.toml", "rb"))["tool"]["cibuildwheel"][sys.argv[1]]
print(value if isinstance(value, str) else " ".join(value))' "$1"
}

install tools build cibuildwheel
for platform in linux macos windows; do
  tools/bin/cibuildwheel --print-build-identifiers --platform $platform clone | xargs
done
tools/bin/python -m build --outdir dist clone > build.log 2>&1 || { cat build.log; exit 1; }
echo "== The sdist holds the files of the commit, and no others"
diff <(git -C clone ls-files | sort) <(tar -tzf dist/*.tar.gz | cut -d/ -f2- | grep -vx PKG-INFO | sort)
CXX=no-such-compiler refused "needs a C++20 compiler" tools/bin/pip install --no-deps dist/*.tar.gz

install wheel $torch dist/*.whl
use wheel
printf GGUF > model.gguf
refused "pip install llama-cpp-python" wheel/bin/constrain doctor --precisions model.gguf
refused "needs Ray" wheel/bin/constrain audit recall --model $model --limit 1 --ray local
refused "no such folder" wheel/bin/constrain doctor --model ./absent
HF_HUB_OFFLINE=1 refused "check its name" wheel/bin/constrain doctor --model absent/absent

install git $torch "git+file://$work/clone"
use git

echo "== cibuildwheel's test command"
wheel/bin/pip install --quiet --no-compile $(setting test-requires)
mkdir sources
for path in $(setting test-sources); do cp -R "clone/$path" sources; done
command=$(setting test-command)
(cd sources && PATH="$work/wheel/bin:$PATH" eval "$command")
echo "== All passed"
