# Every target sets up what it needs in .venv, given Python 3.11+, make and a C++20 compiler.

PYTHON ?= python3
DIST ?= dist
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct --quantize int4
# The Triton that PyTorch's latest release installs, and all that are supported.
TRITON ?= 3.8.0
EVERY_TRITON := 3.6.0 3.7.1 3.8.0 3.9.0

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Or each of the many processes that tests start would compile the whole package.
unexport PYTHONDONTWRITEBYTECODE
CXX_SOURCES := $(shell find csrc -type f)

.PHONY: serve test test-slow test-full check-cuda lint format bench wheel

serve: .venv/installed
	"$(BIN)/halfbyte" serve $(MODEL) $(ARGS)

test: .venv/extra-test
	"$(BIN)/pytest" --numprocesses 2 --dist loadfile $(ARGS)

test-slow: .venv/extra-test
	"$(BIN)/pytest" -m "slow and not exhaustive" $(ARGS)

test-full: .venv/extra-test
	"$(BIN)/pytest" -m "" $(ARGS)
	$(MAKE) check-cuda TRITON="$(EVERY_TRITON)" ARGS=
	$(MAKE) check-cuda ARGS="-m exhaustive"

check-cuda: export TRITON_CACHE_DIR ?= $(CURDIR)/build/triton
check-cuda: .venv/extra-test
	TRITON="$(TRITON)" "$(BIN)/pytest" tests/cuda/check_compiled.py --numprocesses 2 --dist loadgroup $(ARGS)

# mypy reads the types of PyTorch, Triton and Ray, which come with the tests.
lint: .venv/extra-lint .venv/extra-test
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	"$(BIN)/clang-format" --dry-run --Werror $(CXX_SOURCES)

format: .venv/extra-lint
	"$(BIN)/ruff" format .
	"$(BIN)/clang-format" -i $(CXX_SOURCES)

bench: .venv/extra-test .venv/extra-bench
	"$(BIN)/python" -m benchmarks.against_peers $(ARGS)

# It is built from the sdist, so that whatever the sdist lacks shows.
wheel: .venv/tools
	rm -rf build/wheel
	"$(BIN)/python" -m build --outdir build/wheel
	"$(BIN)/auditwheel" repair --wheel-dir "$(DIST)" build/wheel/*.whl

.venv/tools: | .venv/pyvenv.cfg
	"$(BIN)/pip" install auditwheel build patchelf
	touch $@

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml CMakeLists.txt $(CXX_SOURCES) | .venv/pyvenv.cfg
	"$(BIN)/pip" install --editable .
	touch $@

# An extra's own requirements: asking pip for ".[extra]" would compile the kernels again.
.venv/extra-%: pyproject.toml | .venv/installed
	"$(BIN)/python" -c 'import tomllib; print(*tomllib.load(open("$<", "rb"))["project"]["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	"$(BIN)/pip" install --requirement $@.txt
	touch $@
