PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint docs site

demo: $(READY)
	$(BIN)/neuroevo run

test: $(READY)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy neuroevo tasks

docs: $(READY)
	$(BIN)/python docs/generate_settings.py

site: $(READY)
	$(BIN)/mkdocs build --strict
	@# The site must work offline, so no page may load a script, style or image from another host.
	! grep -rE --include='*.html' '<(script|link|img)[^>]+(src|href)="(https?:)?//' site

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@
