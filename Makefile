PYTHON ?= python3
# EXTRAS=,backends also installs the vendors' other runtimes, whose tests are skipped without them.
EXTRAS ?=
# Samsung's Circle verifier and reference runtime, for tests/samsung.py. Without --no-deps it brings PyTorch.
TICO = tico==0.3.0

.PHONY: demo test lint docs bench

demo: .venv/.installed
	.venv/bin/requant demo

test: .venv/.installed-dev$(EXTRAS)
	.venv/bin/pytest --numprocesses auto --maxprocesses 4

lint: .venv/.installed-dev$(EXTRAS)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	git ls-files '*.c' '*.h' | xargs .venv/bin/clang-format --dry-run --Werror
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/.installed
	.venv/bin/python -m requant.report.generate
	.venv/bin/python scripts/ops_page.py
	.venv/bin/python scripts/reference_pages.py

bench: | .venv/bin/python
	.venv/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[benchmarks]"
	.venv/bin/python benchmarks/run.py

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[native]"
	touch $@

.venv/.installed-dev$(EXTRAS): pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[dev$(EXTRAS)]"
	.venv/bin/python -m pip install --quiet --disable-pip-version-check --no-deps $(TICO)
	touch $@ .venv/.installed
