# `make demo` shows the daemon on simulated cards, `make run` starts it, and `make test` runs the tests.
# Each sets up what it needs in .venv.

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
# PyPI's torch drives NVIDIA GPUs and CPUs. AMD GPUs need the ROCm build, which only PyTorch's own index has.
ROCM_INDEX ?= https://download.pytorch.org/whl/rocm7.2
# Options for `gpuwatchd run`, `gpuwatchd install`, the demo or pytest.
ARGS ?=
# The Python and the architecture of the machine that a bundle is for. By default, this one's.
PYTHON_VERSION ?=
MACHINE ?=
# `burn`, `comparisons`, `soak` and `verdicts` take half an hour or so each, and `netcheck` needs root, so they run
# only when named.
BENCHMARKS ?= $(filter-out burn comparisons netcheck soak verdicts,$(basename $(notdir $(wildcard benchmarks/*.py))))

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check

PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: run demo install uninstall bundle test test-slow bytecode test-gpu e2e lint bench peers clean

run: $(VENV)/.torch
	exec $(BIN)/gpuwatchd run $(ARGS)

# Needs gcc, and neither a GPU nor root. At a terminal it waits for Enter twice, unless ARGS=--no-pause.
demo: $(VENV)/.torch
	@exec $(BIN)/python -m tests.demo $(ARGS)

# The systemd service, as root. It gets a virtual environment of its own, without torch.
install:
	scripts/install-service $(ARGS)

uninstall:
	scripts/install-service --remove $(ARGS)

# One archive in dist that installs gpuwatchd, and runs its acceptance tests, where there is no network.
bundle: $(VENV)/.daemon
	$(PIP) install --quiet packaging
	$(BIN)/python scripts/bundle/build.py $(PYTHON_VERSION:%=--python-version=%) $(MACHINE:%=--machine=%) $(ARGS)

# ARGS=--coverage also prints how many lines the tests ran in their own process.
test: bytecode
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: bytecode
	$(PYTEST) -m slow $(ARGS)

# The tests start thousands of processes. Under PYTHONDONTWRITEBYTECODE each would compile the package again.
bytecode: $(VENV)/.dev
	$(BIN)/python -m compileall -q gpuwatchd tests/support

# The acceptance run on real GPUs.
test-gpu: $(VENV)/.dev
	$(BIN)/pytest tests/gpu $(ARGS)

# Against real services, which it installs on Debian. It needs root or sudo.
e2e: $(VENV)/.dev
	scripts/e2e $(abspath $(BIN))/python $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	PYTHON=$(abspath $(BIN))/python scripts/install-bench-peers
	missed=0; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python -m benchmarks.$$name || missed=1; done; \
	exit $$missed

# Real programs that some tests compare with or run in. Without them, those tests are skipped.
peers:
	scripts/install-peers

clean:
	rm -rf $(VENV) .peers .e2e build dist

$(VENV)/.daemon: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' \
		|| { echo 'gpuwatchd needs Python 3.10 or newer; name one, as in: make PYTHON=python3.12' >&2; exit 3; }
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --quiet --editable .
	touch $@

$(VENV)/.torch: $(VENV)/.daemon
	set -e; vendor=$$($(BIN)/python scripts/gpu_vendor.py); \
	if [ "$$vendor" = amd ]; then $(PIP) install '$(TORCH)' --index-url '$(ROCM_INDEX)'; \
	else $(PIP) install '$(TORCH)'; fi
	$(PIP) install --quiet --editable '.[torch]'
	touch $@

$(VENV)/.dev: $(VENV)/.torch
	$(PIP) install --quiet --editable '.[dev]'
	touch $@
