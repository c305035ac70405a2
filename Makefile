# `make demo` and `make test` do their own set-up, in .venv. They need Python, Rust and a C++ compiler.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
NEWEST := $(CURDIR)/.venv-newest/bin
# tch builds against the torch of the first Python on the path, and runs on its libraries.
TORCH_LIB = $(shell $(BIN)/python -c 'import torch; print(torch.__path__[0])')/lib
CARGO = PATH=$(BIN):$$PATH PYO3_PYTHON=$(BIN)/python LIBTORCH_USE_PYTORCH=1 \
	LD_LIBRARY_PATH=$(TORCH_LIB):$$LD_LIBRARY_PATH cargo

# So that lint, the tests and the wheel compile each kernel once between them.
export SERRATE_KERNEL_CACHE ?= $(CURDIR)/target/kernels

COMMA := ,
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
FBGEMM := $(if $(HAS_GPU),fbgemm-gpu,fbgemm-gpu-cpu)==1.6.0
TORCHREC := torchrec==1.6.1
# What the tests may not skip for want of. Add recis and trtllm where their libraries are built.
REQUIRE ?= $(if $(HAS_GPU),cuda$(COMMA))fbgemm,torchrec

NATIVE := $(shell find csrc -type f)
SOURCES := Cargo.toml Cargo.lock pyproject.toml $(NATIVE) \
	$(shell find build src python -type f ! -name '*.pyc')

.PHONY: demo test test-newest-torch install-newest-torch sanitize bench lint format

demo: .venv/.serrate
	$(BIN)/python -m serrate

test: .venv/.serrate .venv/.fbgemm .venv/.torchrec .venv/.group-test .venv/.group-nvcc
	$(CARGO) test --locked --features tch
	$(if $(HAS_GPU),$(CARGO) test --locked --features tch --test tch -- --ignored)
	$(BIN)/python -m pytest --require $(REQUIRE) --numprocesses auto --maxprocesses 8

# The very same wheel, under the newest TorchRec and without FBGEMM.
test-newest-torch: dist/.built install-newest-torch
	$(NEWEST)/pip install --quiet --force-reinstall --no-deps dist/*.whl
	$(NEWEST)/python -m serrate
	$(NEWEST)/python -m pytest --require torchrec --numprocesses auto --maxprocesses 8

install-newest-torch:
	$(PYTHON) -m venv .venv-newest
	$(NEWEST)/pip install --quiet --upgrade pip
	$(NEWEST)/pip install --quiet --upgrade torch --group test --group torchrec
	$(NEWEST)/pip install --quiet --upgrade --no-deps torchrec

# Without PyTorch's memory cache, and with padding: an overrun into a neighbour would go unseen.
sanitize: .venv/.serrate .venv/.fbgemm .venv/.torchrec .venv/.group-test
	for tool in 'memcheck --padding 4096' racecheck synccheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--kernel-name kns=serrate $(BIN)/python -m pytest --require $(REQUIRE) \
			--numprocesses 4 -m 'cuda and not unsanitized' || exit; \
	done

bench: .venv/.serrate .venv/.fbgemm .venv/.torchrec
	$(BIN)/python -m benches --require $(REQUIRE)
	$(BIN)/python -m benches.dlrm --require $(REQUIRE)
	$(BIN)/python -m benches.cache --require $(REQUIRE)

# With doc-only, clippy does not compile tch's C++.
lint: .venv/.group-demo .venv/.group-lint .venv/.group-nvcc
	cargo fmt --check
	$(CARGO) clippy --locked --all-targets --all-features --features tch/doc-only -- --deny warnings
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: .venv/.group-lint
	cargo fmt
	$(BIN)/clang-format -i $(NATIVE)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

.venv/.created:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	touch $@

.venv/.group-%: pyproject.toml .venv/.created
	$(BIN)/pip install --group $*
	touch $@

.venv/.fbgemm: .venv/.group-demo
	$(BIN)/pip install $(FBGEMM)
	touch $@

# TorchRec would pull in the newest fbgemm-gpu, and tensordict may ask for a newer torch.
.venv/.torchrec: pyproject.toml .venv/.group-demo
	$(BIN)/pip install --group demo --group torchrec
	$(BIN)/pip install --no-deps $(TORCHREC)
	touch $@

# In pip's isolated environment, which has no torch, as for anyone who runs `pip install .`
dist/.built: $(SOURCES) .venv/.created
	rm -f dist/*.whl
	$(BIN)/pip wheel --no-deps --wheel-dir dist .
	touch $@

.venv/.serrate: dist/.built .venv/.group-demo
	$(BIN)/pip install --quiet --force-reinstall --no-deps dist/*.whl
	touch $@
