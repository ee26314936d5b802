# Needs only make and Python 3.11 to 3.14. Poetry goes into .poetry, and the locked packages into .venv.
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11 python3.14; do \
	$$p -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' 2>/dev/null && echo $$p && break; done)
INSTALL = VIRTUAL_ENV="$(CURDIR)/.venv" POETRY_KEYRING_ENABLED=false .poetry/bin/poetry install --compile --no-interaction
# From Python 3.13 on, the lock leaves dm_control out, since its labmaze has no wheel. Only its mazes need that.
ADD_DM_CONTROL = .venv/bin/pip install --quiet --no-deps dm-control==1.0.54

.PHONY: train test test-slow docs speed mjlab test-mjlab

train: .venv/.base
	.venv/bin/python cleanrl/rpo_continuous_action.py --env-id dm_control/walker-run-v0 --preset fast $(ARGS)

test: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest -n 2 --dist worksteal

test-slow: .venv/.dev
	.venv/bin/pytest -m slow

docs: .venv/.dev
	.venv/bin/mkdocs build --strict

speed: .venv/.peers
	.venv/bin/python -m benchmark.speed $(ARGS)

mjlab: .venv-mjlab/.done

test-mjlab: .venv-mjlab/.done
	.venv-mjlab/bin/pytest -m slow tests/envs/test_mjlab.py

.poetry/bin/poetry .venv/pyvenv.cfg: | python-found
.PHONY: python-found
python-found:
	@test -n "$(PYTHON)" || { echo "Python 3.11 to 3.14 is needed: make PYTHON=/path/to/python"; exit 1; }

.poetry/bin/poetry:
	$(PYTHON) -m venv .poetry
	.poetry/bin/pip install --quiet poetry==2.5.3

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/.base: poetry.lock | .poetry/bin/poetry .venv/pyvenv.cfg
	$(INSTALL) --only main
	$(ADD_DM_CONTROL)
	touch $@

.venv/.dev: poetry.lock | .poetry/bin/poetry .venv/pyvenv.cfg
	$(INSTALL) --extras all
	$(ADD_DM_CONTROL)
	touch $@

.venv/.peers: poetry.lock | .poetry/bin/poetry .venv/pyvenv.cfg
	$(INSTALL) --only main,peers
	$(ADD_DM_CONTROL)
	touch $@

# mjlab pins an older MuJoCo than dm_control needs, so this environment has none of the other simulators.
# It also calls torch.jit.script, which torch 2.16 lacks.
.venv-mjlab/.done: | python-found
	$(PYTHON) -m venv .venv-mjlab
	.venv-mjlab/bin/pip install --quiet mjlab==1.6.1 'torch==2.13.*' 'gymnasium>=1.4' \
		filelock google-crc32c imageio onnxruntime psutil pytest
	.venv-mjlab/bin/pip install --quiet --no-deps --editable .
	touch $@
