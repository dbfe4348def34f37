# Targets set up .venv as needed. To choose its interpreter: make PYTHON=/path/to/python3.11
PYTHON ?= $(shell python3.11 -c '' 2>/dev/null && echo python3.11 || echo python3)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps
READY := .venv/requirements.lock $(BIN)/build_task
APP := plans/draw/app
NPM_FLAGS := --prefer-offline --ignore-scripts --no-audit --no-fund

.PHONY: demo app test test-quick lint protos lock bench peers venv bytecode

demo: $(READY) plans/digits/model.keras
	$(BIN)/build_task --config plans/digits/spec.textproto
	$(BIN)/build_task simulate out/digits --data plans/digits/data --eval_data plans/digits/data/held_out.npz --cohort 10

app: $(READY) plans/draw/model.keras $(APP)/dist/index.html
	$(BIN)/build_task --config plans/draw/spec.textproto
	$(BIN)/build_task rehearse out/draw --data plans/draw/data/devices.npz --app $(APP)/dist

# The app gets the browser client as any other would: packed, and then installed.
$(APP)/dist/index.html: $(wildcard task_builder/browser/*.js* $(APP)/*.* $(APP)/src/*) node_modules/.package-lock.json
	cd $(APP) && npm ci $(NPM_FLAGS)
	npm pack --silent ./task_builder/browser --pack-destination $(APP)/node_modules
	cd $(APP) && npm install --no-save $(NPM_FLAGS) ./node_modules/task_builder-*.tgz && npm run --silent build

# The script writes the data too, and the model last.
plans/%/model.keras: plans/%/make_inputs.py | $(READY)
	$(BIN)/python $<

# Three workers for two cores, since the tests that run NVFlare mostly wait. In folder order, those are spread out.
test: bytecode
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

test-quick: bytecode
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

lint: $(READY) node_modules/.package-lock.json
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tools/generate_protos.py --check
	$(BIN)/python tools/lock_requirements.py --check
	npm run --silent lint

protos: $(READY)
	$(BIN)/python tools/generate_protos.py

# Records what is installed, so it must not first put the old lock's versions back.
lock:
	$(BIN)/python tools/lock_requirements.py

bench: bytecode peers
	$(BIN)/python -m tools.bench

peers: .venv/peers/requirements.txt

.venv/peers/requirements.txt: tools/bench/peers/requirements.txt | $(BIN)/pip
	$(BIN)/python -m venv .venv/peers
	.venv/peers/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	@cp $< $@

venv: $(READY)

# As pip does for an installed package. Under PYTHONDONTWRITEBYTECODE, each process would compile the source again.
bytecode: $(READY)
	@$(BIN)/python -m compileall -q task_builder

$(BIN)/pip:
	@command -v $(PYTHON) >/dev/null || { echo "task_builder needs Python 3.11, but $(PYTHON) was not found" >&2; exit 1; }
	@$(PYTHON) -I task_builder/support/toolchain/platforms.py
	$(PYTHON) -m venv .venv

# The copy is made last, so an interrupted install is picked up again.
.venv/requirements.lock: requirements.lock | $(BIN)/pip
	@cmp -s $< $@ || { echo "Installing requirements.lock into .venv (two minutes the first time)"; $(INSTALL) -r $<; }
	@cp $< $@

node_modules/.package-lock.json: package-lock.json
	@command -v npm >/dev/null || { echo "Checking the browser client needs Node.js 20 or later, with npm" >&2; exit 1; }
	npm ci $(NPM_FLAGS)

$(BIN)/build_task: | .venv/requirements.lock
	$(INSTALL) --no-build-isolation --editable .
