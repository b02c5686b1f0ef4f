PYTHON ?= python3
VENV ?= .venv
PEERS := benchmarks/.peers
INTEGRATIONS := $(VENV)/integrations
PACKAGES_OF = $(shell $(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')
PROTOC := $(VENV)/protoc

.PHONY: demo test test-long test-released docs lint test-integrations library-environments generated peers

demo: $(VENV)/.core
	$(VENV)/bin/obsray demo

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q -n 3 --dist loadfile -m "not long"

# Chaos, drills, real servers and whole training runs.
test-long: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q -n 3 --dist loadfile -m long

# The examples in the docs of the last release, unchanged.
test-released: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q -n 2 tests/docs/released/run.py

# Builds the manual into build/site. A broken link, or a page that mkdocs.yml leaves out, fails it.
docs: $(VENV)/.docs
	$(VENV)/bin/python -m mkdocs build

# Other libraries on obsray. They have an environment of their own, which Ray is not in.
test-integrations: $(INTEGRATIONS)/.borrows $(INTEGRATIONS)/.tensorflow
	$(INTEGRATIONS)/bin/python -m pytest -q -n 2 tests/integrations

# That environment, and one that adds Ray to it, for `python -m benchmarks.libraries`.
library-environments: $(INTEGRATIONS)/.borrows $(PEERS)/.ready
	$(PYTHON) -m venv --without-pip $(INTEGRATIONS)-on-ray
	printf 'import site; site.addsitedir("%s")\n' $(call PACKAGES_OF,$(INTEGRATIONS)) $(call PACKAGES_OF,$(PEERS)) \
		> $(subst $(INTEGRATIONS),$(INTEGRATIONS)-on-ray,$(call PACKAGES_OF,$(INTEGRATIONS)))/borrowed.pth

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# Generated files are committed, and the tests check that they are current.
generated: $(VENV)/.test $(PROTOC)/.ready
	$(PROTOC)/bin/python protos/generate.py
	$(VENV)/bin/python -m grafana.build
	$(VENV)/bin/python docs/generate_reference.py
	$(VENV)/bin/python docs/chart.py
	$(VENV)/bin/python -m benchmarks.ray_names --docs

# Ray, Dask and Daft, in an environment of their own, for the benchmarks and the bridge's tests.
peers: $(PEERS)/.ready

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e .
	touch $@

$(VENV)/.test: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e '.[test]'
	touch $@

$(VENV)/.docs: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e '.[docs]'
	touch $@

$(VENV)/.lint: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e '.[test,lint]'
	touch $@

# Generated code needs a protobuf and a grpcio as new as its generator, so this one sets their floors.
$(PROTOC)/.ready: | $(VENV)/bin/python
	$(PYTHON) -m venv $(PROTOC)
	$(PROTOC)/bin/python -m pip install -q grpcio-tools==1.71.0
	touch $@

$(INTEGRATIONS)/.installed: tests/integrations/requirements.txt tests/integrations/excluded.txt | $(VENV)/.test
	$(PYTHON) -m venv $(INTEGRATIONS)
	$(INTEGRATIONS)/bin/python -m pip install -q uv
	$(INTEGRATIONS)/bin/uv pip install -q --python $(INTEGRATIONS) -r $< --excludes tests/integrations/excluded.txt
	touch $@

# In a folder that only its own test looks in, since other libraries behave differently if they find it.
$(INTEGRATIONS)/.tensorflow: | $(INTEGRATIONS)/.installed
	$(INTEGRATIONS)/bin/uv pip install -q --python $(INTEGRATIONS) --target $(INTEGRATIONS)/tensorflow tensorflow-cpu==2.22.1
	touch $@

# It sees the main environment's packages after its own: obsray, pytest, scikit-learn and PyTorch.
$(INTEGRATIONS)/.borrows: $(INTEGRATIONS)/.installed
	echo 'import site; site.addsitedir("$(call PACKAGES_OF,$(VENV))")' > $(call PACKAGES_OF,$(INTEGRATIONS))/zz_main.pth
	touch $@

$(PEERS)/.ready:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install -q torch==2.13.0
	$(PEERS)/bin/python -m pip install -q 'ray[default,serve,data,train,tune,rllib]==2.61.*' 'dask[distributed]' scikit-learn psutil
	$(PEERS)/bin/python -m pip install -q 'daft==0.7.*' pillow 'tpchgen-cli==4.*'
	touch $@
