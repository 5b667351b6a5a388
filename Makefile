# Every target sets up what it needs. MegEngine ends at Python 3.10 and NumPy 1, so PyTorch and
# NumPy 2 get an environment of their own.
MEGENGINE := .venv
TORCH := .venv-torch
UV := .venv-uv/bin/uv

.PHONY: test demo bench lint

test: $(MEGENGINE)/.installed $(TORCH)/.installed
	$(MEGENGINE)/bin/pytest $(ARGS)
	$(TORCH)/bin/pytest $(ARGS)

demo: $(MEGENGINE)/.installed
	$(MEGENGINE)/bin/python examples/digits.py $(ARGS)

bench: $(MEGENGINE)/.installed $(TORCH)/.installed
	$(MEGENGINE)/bin/python -m bench $(ARGS)
	$(TORCH)/bin/python -m bench $(ARGS)

lint: $(MEGENGINE)/.installed
	$(MEGENGINE)/bin/ruff check
	$(MEGENGINE)/bin/ruff format --check
	$(MEGENGINE)/bin/mypy
	$(MEGENGINE)/bin/lint-imports

$(MEGENGINE)/.installed: pyproject.toml | $(MEGENGINE)/pyvenv.cfg
	$(MEGENGINE)/bin/pip install --editable ".[mpi,demo,test,dev]"
	touch $@

$(TORCH)/.installed: pyproject.toml | $(TORCH)/pyvenv.cfg
	$(TORCH)/bin/pip install --editable ".[torch,cuda,test]" torch==2.13.0
	touch $@

# uv finds each Python, and downloads one that the machine lacks.
$(MEGENGINE)/pyvenv.cfg: | $(UV)
	$(UV) venv --seed --python 3.10 $(MEGENGINE)

$(TORCH)/pyvenv.cfg: | $(UV)
	$(UV) venv --seed --python 3.11 $(TORCH)

$(UV):
	python3 -m venv .venv-uv
	.venv-uv/bin/pip install uv
