# Any Python will do here: it only gets uv, which finds or fetches the version in .python-version.
PYTHON ?= python3
BIN := .venv/bin
UV := .uv/bin/uv
INSTALL := $(UV) pip install --quiet --python .venv --excludes install/without-compiler.txt --constraints requirements.txt
# On Linux, PyPI's torch brings gigabytes of CUDA libraries, which only an NVIDIA card can use.
WANTS_CPU_TORCH := [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1

.PHONY: demo test lint install lean

demo: install
	$(BIN)/slicewise demo

test: .venv/.tools
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed

# Enough to segment with an exported model, and no torch.
lean: $(UV)
	$(UV) venv --quiet --clear .venv-lean
	$(UV) pip install --quiet --python .venv-lean --excludes install/without-torch.txt --constraints requirements.txt .

$(UV):
	$(PYTHON) -m venv .uv
	.uv/bin/python -m pip install --quiet --constraint requirements.txt uv

.venv/.python: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	touch $@

.venv/.installed: .venv/.python requirements.txt pyproject.toml
	@if $(WANTS_CPU_TORCH); then \
		UV_HTTP_RETRIES=0 $(INSTALL) --torch-backend cpu torch torchvision 2>/dev/null \
		|| echo "The CPU build of torch cannot be had here, so the larger one from PyPI is used."; \
	fi
	$(INSTALL) --editable .
	touch $@

.venv/.tools: .venv/.installed common/slicewise/label/install.py
	$(INSTALL) --requirements requirements.txt
	$(BIN)/python -m slicewise.label.install
	touch $@
