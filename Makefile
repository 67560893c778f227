PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-bench/bin
MERLIN := .venv-merlin/bin
BASELINE := build/keyrow-0.1
INSTALL := -m pip install --quiet --disable-pip-version-check
PINNED := $(INSTALL) --constraint constraints.txt

# Huge pages for torch's own tensors, which is the peers' best setting.
bench bench-%: export THP_MEM_ALLOC_ENABLE = 1

.PHONY: demo test lint bench

demo: .venv/with-demo
	$(BIN)/keyrow demo $(ARGS)

test: lint
	tools/ensure_redis.sh $(abspath .venv)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: bench-step

bench-join: .venv/with-dev .venv-merlin/ready
	$(BIN)/python -m benchmarks.join --merlin $(MERLIN)/python

bench-step bench-serving bench-overhead: bench-%: .venv-bench/ready $(BASELINE)/src
	$(PEERS)/python -m benchmarks.$* --baseline $(BASELINE) $(ARGS)

$(BASELINE)/src:
	mkdir -p $(BASELINE)
	git archive --output $(BASELINE).tar b42878c src
	tar -xf $(BASELINE).tar -C $(BASELINE)

# Any other module of benchmarks/, as in `make bench-ops`.
bench-%: .venv-bench/ready
	$(PEERS)/python -m benchmarks.$* $(ARGS)

.venv/with-demo: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PINNED) --editable '.[demo]'
	touch $@

.venv/with-dev: .venv/with-demo
	$(BIN)/python $(PINNED) --editable '.[demo,dev,gpu,redis]'
	touch $@

.venv-bench/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bench
	$(PEERS)/python $(PINNED) --editable '.[redis]' fbgemm-gpu-cpu==1.8.0 \
		tensordict torchmetrics tqdm pyre-extensions iopath
	$(PEERS)/python $(INSTALL) --no-deps torchrec==1.8.0
	touch $@

.venv-merlin/ready:
	$(PYTHON) -m venv .venv-merlin
	$(MERLIN)/python $(INSTALL) --no-deps merlin-core merlin-dataloader
	$(MERLIN)/python $(INSTALL) torch==2.13.0 numpy==1.24.4 pandas==1.5.3 dask==2023.5.1 \
		distributed==2023.5.1 pyarrow==12.0.1 protobuf==3.20.3 tensorflow-metadata==1.14.0 \
		pynvml==11.4.1 numba tqdm betterproto==1.2.5 npy-append-array==0.9.16
	touch $@
