PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test docs

demo: $(VENV)/.vision
	$(BIN)/gazeadapt demo --overwrite

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/zensical build --strict --clean
	$(BIN)/pytest

docs: $(VENV)/.dev
	$(BIN)/zensical serve

$(VENV)/pyvenv.cfg: .python-version
	@$(PYTHON) -c "" 2>/dev/null || { echo "$(PYTHON) was not found. Install it, or pass its path as PYTHON=."; exit 1; }
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that pip runs only when the dependencies have changed.
$(VENV)/.%: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
