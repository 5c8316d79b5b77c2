PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint install

demo: install
	$(BIN)/slicewise demo

test: .venv/.tools
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/.installed

.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements.txt --editable .
	touch $@

.venv/.tools: .venv/.installed common/slicewise/label/install.py
	$(BIN)/python -m pip install --quiet --requirement requirements.txt
	$(BIN)/python -m slicewise.label.install
	touch $@
