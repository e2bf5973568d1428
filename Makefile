# PYTHON=/path/to/python chooses the interpreter. The default is 3.14, which can export to ONNX, or else 3.15.
BIN := .venv/bin
PY312 := .venv-py312
PACKAGES := $(wildcard plugins/*) examples/vitimm-echo
PROJECT_FILES := pyproject.toml $(PACKAGES:%=%/pyproject.toml)
SOURCES := vitimm_core $(wildcard plugins/*/vitimm_* plugins/*/src/vitimm_*) examples/vitimm-echo/vitimm_echo
# The arguments of Python that install packages. CI sets .ci/install.py, which is faster.
INSTALL := -m pip install
EXAMPLE_DATA := runs/eicu-demo

# $(call print_python,CONDITION): arguments that make Python print its path, if its version meets CONDITION.
print_python = -c 'import sys; sys.version_info[:2] $(1) or sys.exit(1); print(sys.executable)' 2>/dev/null
# $(call find_python,VERSIONS,CONDITION): the path of the first such Python, or nothing. The search runs
# outside the checkout, because here a version manager's shims obey .python-version, installed or not.
find_python = $(shell cd / && for version in $(1); do \
	  PYENV_VERSION=$$version python$$version $(call print_python,$(2)) && exit; \
	done; python3 $(call print_python,$(2)) || python $(call print_python,$(2)))
SUPPORTED := >= (3, 14)
ONLY_312 := == (3, 12)
BASE_PYTHON = $(if $(PYTHON),$(shell "$(PYTHON)" $(call print_python,$(SUPPORTED)) \
	|| (cd / && "$(PYTHON)" $(call print_python,$(SUPPORTED)))),$(call find_python,3.14 3.15,$(SUPPORTED)))
PYTHON312 ?= $(call find_python,3.12,$(ONLY_312))

.PHONY: demo example test test-py312 lint bench check-gpu create-venv FORCE

# A small cohort, small radiographs and a short schedule keep the demo quick.
demo: .venv/installed
	$(BIN)/python -c 'from vitimm_core.sources.synthetic import generate; generate("runs/demo-data", 300)'
	$(BIN)/vitimm train --data runs/demo-data --modality clinical --modality medications --modality ecg --modality cxr \
	  --epochs 8 --set cxr.size=112

example: .venv/installed $(EXAMPLE_DATA)
	$(BIN)/vitimm train --data $(EXAMPLE_DATA) --modality clinical --hours 24

# The download is renamed last, so that an interrupted one resumes.
runs/eicu-demo: | .venv/installed
	$(BIN)/vitimm download eicu-demo --out $@.partial
	mv $@.partial $@

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# The source tree must also run on GPU images that have Python 3.12 and torch 2.11.
test-py312:
	@python="$(PYTHON312)"; \
	if [ -z "$$python" ]; then echo "Skipped test-py312: there is no Python 3.12. Set PYTHON312 to its path."; \
	else $(MAKE) --no-print-directory $(PY312)/installed PYTHON312="$$python" && \
	  PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(PY312)/bin/python -m pytest tests/test_smoke.py; fi

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(SOURCES)
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python -m benchmarks $(NAME)

check-gpu: .venv/installed
	$(BIN)/python -m benchmarks.check_gpu $(ARGS)

.venv/installed: .venv/pyvenv.cfg $(PROJECT_FILES)
	$(BIN)/python $(INSTALL) --quiet -e ".[dev,onnx]" $(PACKAGES:%=-e %)
	touch $@

# An environment is kept if it has pip and a supported Python, which must be of PYTHON's version if that is set.
.venv/pyvenv.cfg: FORCE
	@python="$(if $(PYTHON),$(BASE_PYTHON),$(BIN)/python)"; \
	[ -f $@ ] && [ "$$($(BIN)/python -V 2>&1)" = "$$("$$python" -V 2>/dev/null)" ] && \
	  $(BIN)/python -c 'import sys, pip; sys.exit(not sys.version_info $(SUPPORTED))' 2>/dev/null || \
	  $(MAKE) --no-print-directory create-venv

create-venv:
	@python="$(BASE_PYTHON)"; \
	if [ -z "$$python" ]; then \
	  echo "ViTiMM needs Python 3.14 or newer, and $(if $(PYTHON),PYTHON=$(PYTHON) is older or does not run,PATH has none)." \
	    "Install it, or name it: make PYTHON=/path/to/python3.14" >&2; exit 1; \
	fi; \
	echo "Creating .venv with $$("$$python" -V) ($$python)."; \
	"$$python" -m venv --clear .venv

# Only the few modules that the smoke test imports need bytecode, which it writes itself.
$(PY312)/installed: $(PROJECT_FILES) .ci/py312_requirements.py
	"$(PYTHON312)" -m venv --clear $(PY312)
	$(PY312)/bin/python .ci/py312_requirements.py $(PROJECT_FILES) > $(PY312)/requirements.txt
	$(PY312)/bin/python $(INSTALL) --quiet --no-compile -r $(PY312)/requirements.txt
	$(PY312)/bin/python -m pip install --quiet --no-deps --ignore-requires-python -e . $(PACKAGES:%=-e %)
	touch $@
