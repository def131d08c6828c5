# Each target sets up what it needs in $(VENV). A C++20 compiler and Python 3.11+ must be there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
NATIVE := $(shell find constrain -name '*.[ch]pp')
WITH_EXTRAS := PYTHONPATH=$(abspath $(VENV))/extras OMP_NUM_THREADS=1 $(BIN)/python
TORCH ?= torch==2.13.0
TRITON ?= triton==3.9.0

.PHONY: install demo test test-extras test-triton gpu-check lint format sanitize sanitize-threads install-check bench clean

install: $(VENV)/.installed

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(PIP) $(TORCH) scikit-build-core nanobind cmake ninja
	touch $@

$(VENV)/.installed: $(VENV)/.tools pyproject.toml CMakeLists.txt $(NATIVE)
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) --no-build-isolation --editable .
	touch $@

# The last two are wanted only for the vocabulary files that they ship.
$(VENV)/.dev: pyproject.toml | install
	$(PIP) --upgrade "pip>=25.1"
	$(PIP) --group dev
	$(PIP) --no-deps llama-models mistral-common
	touch $@

# guidance pins an older llguidance, so it gets a folder of its own.
$(VENV)/.peers: $(VENV)/.dev
	$(PIP) llguidance glrmask
	$(PIP) --upgrade --target $(VENV)/guidance guidance==0.3.1
	touch $@

# A build of torch for CUDA brings the Triton that goes with it.
$(VENV)/.triton: $(VENV)/.dev
	$(BIN)/python -m pip show --quiet triton || $(PIP) --no-deps $(TRITON)
	touch $@

# transformers imports torchao wherever it is installed, so the optional libraries get a folder of their own.
# The tests' models are tiny, so llama.cpp is built for a short compile.
$(VENV)/.extras: $(VENV)/.dev
	CMAKE_ARGS="-DLLAVA_BUILD=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O0" PATH="$(abspath $(BIN)):$$PATH" \
		$(PIP) --upgrade --no-deps --target $(VENV)/extras --group extras
	touch $@

demo: install
	$(BIN)/constrain audit intents --model HuggingFaceTB/SmolLM2-135M-Instruct \
		--precisions fp16,int8,nf4 --limit 200 --out out/demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# These tests would skip a library that is missing, hence the import before them.
test-extras: $(VENV)/.extras
	$(WITH_EXTRAS) -c "import compressed_tensors, gguf, llama_cpp, ray, torchao"
	$(WITH_EXTRAS) -m pytest tests/audit/run/test_checkpoints.py tests/audit/run/test_ray.py tests/backends/llamacpp

test-triton: $(VENV)/.triton
	CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/runtime/triton

gpu-check: $(VENV)/.dev
	$(BIN)/python -m bench.gpu $(OPTIONS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

sanitize: $(VENV)/.dev
	tests/sanitize.sh $(BIN) address,undefined tests/matching tests/backends/exact/test_native.py tests/runtime/test_kernels.py

sanitize-threads: $(VENV)/.dev
	tests/sanitize.sh $(BIN) thread tests/matching -k threads

install-check:
	tests/install.sh $(PYTHON) $(TORCH)

# MASKBENCH is the path of the schemas; docs/performance.md says where to get them.
bench: $(VENV)/.peers
	$(if $(MASKBENCH),,$(error Give the path of the schemas: make bench MASKBENCH=maskbench.jsonl))
	$(BIN)/python -m bench.masks $(MASKBENCH) --sample 2000
	$(BIN)/python -m bench.masks $(MASKBENCH) --sample 200 --largest 10000 --engines constrain llguidance glrmask
	$(BIN)/python -m bench.grammar_masks
	$(BIN)/python -m bench.mask_threads $(MASKBENCH)
	PYTHONPATH=$(VENV)/guidance $(BIN)/python -m bench.end_to_end --repeats 1

clean:
	rm -rf build out $(VENV)
