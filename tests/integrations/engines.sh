#!/usr/bin/env bash
# Tests the back ends against the released vLLM and SGLang: engines.sh VENV_BIN [VLLM_VERSION]
# The engines go into a folder of their own, with only what those tests import, and without their torch.
# Importing them patches torch and transformers, so no other test shares the process.
set -euo pipefail
bin=$1 vllm=${2:-0.36.0}
folder=build/engines-$vllm

if [ ! -f "$folder/.installed" ]; then
  "$bin/python" -m pip install --quiet --no-deps --no-compile --only-binary :all: --upgrade --target "$folder" \
    "vllm==$vllm" sglang==1.0.1 xgrammar==0.2.9 apache-tvm-ffi==0.1.11 triton \
    aiohappyeyeballs aiohttp aiosignal cachetools cbor2 cloudpickle frozenlist llguidance meteorjson msgspec \
    multidict openai-harmony orjson partial-json-parser propcache py-cpuinfo pybase64 python-multipart pyzmq \
    uvloop xxhash yarl
  touch "$folder/.installed"
fi
# The tests would skip an engine that cannot be found.
export PYTHONPATH=$folder
"$bin/python" -c "from importlib.util import find_spec; assert find_spec('vllm') and find_spec('sglang')"
"$bin/python" -m pytest tests/integrations/test_{vllm,vllm_backend,sglang}.py
