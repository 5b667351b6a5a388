# Every target sets up what it needs. PyTorch and the tools get Python 3.15 and their newest
# releases. MegEngine ends at Python 3.10 and NumPy 1, so it has an environment of its own.
MEGENGINE := .venv
TORCH := .venv-torch
OLDEST_TORCH := .venv-torch-oldest
UV := .venv-uv/bin/uv

.PHONY: test test-megengine test-torch test-oldest-torch rehearse-gpu demo bench lint

# The two suites run side by side.
test: $(MEGENGINE)/.installed $(TORCH)/.installed
	$(MAKE) --jobs 2 --output-sync --keep-going test-megengine test-torch

# The compiler and the transports know no framework, so the suites share out their longest tests.
test-megengine: $(MEGENGINE)/.installed
	$(MEGENGINE)/bin/pytest --ignore tests/codegen --ignore tests/passes $(ARGS)

test-torch: $(TORCH)/.installed
	$(TORCH)/bin/pytest --ignore tests/comm $(ARGS)

test-oldest-torch: $(OLDEST_TORCH)/.installed
	$(OLDEST_TORCH)/bin/pytest tests/frontends/torch tests/stored $(ARGS)

# What tests/gpu/run would do on a card, on the simulator.
rehearse-gpu: $(OLDEST_TORCH)/.installed
	$(OLDEST_TORCH)/bin/python -m tests.gpu.rehearsal $(ARGS)

demo: $(MEGENGINE)/.installed
	$(MEGENGINE)/bin/python examples/digits.py $(ARGS)

bench: $(MEGENGINE)/.installed $(TORCH)/.installed
	$(MEGENGINE)/bin/python -m bench $(ARGS)
	$(TORCH)/bin/python -m bench $(ARGS)

lint: $(TORCH)/.installed
	$(TORCH)/bin/ruff check
	$(TORCH)/bin/ruff format --check
	$(TORCH)/bin/mypy
	$(TORCH)/bin/lint-imports

$(MEGENGINE)/.installed: pyproject.toml | $(MEGENGINE)/pyvenv.cfg
	$(MEGENGINE)/bin/pip install --editable ".[mpi,demo,test]"
	touch $@

$(TORCH)/.installed: pyproject.toml | $(TORCH)/pyvenv.cfg
	$(UV) pip install --compile-bytecode --python $(TORCH) --upgrade --editable ".[torch,cuda,mpi,test,models,dev]"
	touch $@

$(OLDEST_TORCH)/.installed: pyproject.toml | $(OLDEST_TORCH)/pyvenv.cfg
	$(UV) pip install --compile-bytecode --python $(OLDEST_TORCH) --editable ".[torch,cuda,test,models]" "torch==2.11.*"
	touch $@

# uv finds each Python, and downloads one that the machine lacks.
$(MEGENGINE)/pyvenv.cfg: | $(UV)
	$(UV) venv --seed --python 3.10 $(MEGENGINE)

$(TORCH)/pyvenv.cfg: | $(UV)
	$(UV) venv --seed --python 3.15 $(TORCH)

$(OLDEST_TORCH)/pyvenv.cfg: | $(UV)
	$(UV) venv --seed --python 3.12 $(OLDEST_TORCH)

$(UV):
	python3 -m venv .venv-uv
	.venv-uv/bin/pip install uv
