PYTHON ?= python3
VENV := .venv
TRAINMARK := $(VENV)/bin/trainmark
PIP := $(VENV)/bin/python -m pip --disable-pip-version-check install -q

WORKLOADS := $(patsubst workloads/%/workload.toml,%,$(wildcard workloads/*/workload.toml))
CLASSIC := vgg16 resnext101-cifar10 alexnet-mxnet conv3d-upsample

# Names such as MODE or DATA are often in the environment for other reasons, so only GPUS,
# BATCH_SIZE and ARGS are taken from there.
given = $(if $(filter command,$(origin $(1))),$($(1)))
option = $(if $(2),$(1) '$(2)')
OPTIONS = $(strip $(call option,--gpus,$(GPUS)) $(call option,--batch-size,$(BATCH_SIZE)) \
	$(call option,--backend,$(call given,BACKEND)) $(call option,--device,$(call given,DEVICE)) \
	$(call option,--mode,$(call given,MODE)) $(call option,--preset,$(call given,PRESET)) \
	$(call option,--nproc,$(call given,NPROC)) $(call option,--repeats,$(call given,REPEATS)) \
	$(call option,--stack,$(call given,STACK)) $(call option,--data,$(call given,DATA)) $(ARGS))

.PHONY: help setup doctor accept bench-all bench-vgg16-apex test test-quick lint lock schema version dist images join-images $(WORKLOADS:%=bench-%)

help: ## List the targets
	@for name in $(WORKLOADS); do \
		printf '  %-26s %s\n' bench-$$name "$$(sed -n 's/^description = "\(.*\)"/\1/p' workloads/$$name/workload.toml)"; done
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-26s %s\n", $$1, $$2}' Makefile
	@echo
	@echo 'Variables: GPUS BATCH_SIZE BACKEND DEVICE MODE PRESET NPROC REPEATS STACK DATA, and ARGS for any other option.'
	@echo 'Example:   make bench-vgg16 GPUS=device=0,1 BATCH_SIZE=64 ARGS="--timeout 600"'

$(WORKLOADS:%=bench-%): bench-%: $(TRAINMARK)
	@exec $(TRAINMARK) run $* $(OPTIONS)

bench-vgg16-apex: $(TRAINMARK) ## VGG16 through apex's amp and DDP
	@exec $(TRAINMARK) run vgg16 --stack pytorch-apex $(OPTIONS)

bench-all: $(TRAINMARK) ## VGG16, ResNeXt, AlexNet and Conv3d, in one table
	@exec $(TRAINMARK) run $(CLASSIC) $(OPTIONS)

setup: $(TRAINMARK) ## Make .venv, and fit Docker Compose to this host
	@$(TRAINMARK) setup $(ARGS)

doctor: $(TRAINMARK) ## Say whether this host can run each stack
	@$(TRAINMARK) doctor

accept: $(TRAINMARK) ## Test this machine or a fleet, and say which nodes pass
	@exec $(TRAINMARK) accept $(OPTIONS)

test: $(VENV)/dev ## Run every test: builds the images, and starts containers and a cluster
	$(VENV)/bin/pytest $(ARGS)

test-quick: $(VENV)/dev ## Run the tests that train nothing and need no Docker
	$(VENV)/bin/pytest -q -n auto --dist worksteal -m 'not slow and not docker and not cluster and not gpu' $(ARGS)

lint: $(VENV)/dev ## Run ruff, import-linter, mypy and hadolint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy runner workloads/harness workloads/kernels benchmarks k8s
	for name in $(WORKLOADS); do $(VENV)/bin/mypy workloads/$$name/*.py || exit; done
	$(VENV)/bin/hadolint $(wildcard docker/*/Dockerfile) tests/fixtures/Dockerfile

LOCK := uv pip compile -q --universal --python-version 3.10 --generate-hashes --no-header --no-annotate \
	--overrides docker/pytorch-smdebug/overrides.txt
lock: ## Bring the lock files in line with their .in files (needs uv)
	$(LOCK) pyproject.toml -o docker/runner/requirements.txt
	for wanted in requirements-dev.in docker/*/*.in; do $(LOCK) $$wanted -o $${wanted%.in}.txt || exit; done

schema: $(TRAINMARK) ## Write docs/summary.schema.json from the code
	$(VENV)/bin/python -c 'import msgspec; from trainmark.model import summary; from trainmark.store import files; \
		print(files.to_json(msgspec.json.schema(summary.Summary)), end="")' >docs/summary.schema.json

VERSION = $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' runner/trainmark/__init__.py)
version: ## Write the runner's version into each file that names one of our images
	sed -i -E 's#(trainmark/[a-z0-9-]+):[0-9]+\.[0-9]+\.[0-9]+#\1:$(VERSION)#g' compose.yaml k8s/*.yaml examples/*.yaml docs/*.md

dist: $(TRAINMARK) ## Build the wheel, in dist/. TAG=vX.Y.Z must be the version
	@test '$(or $(call given,TAG),v$(VERSION))' = 'v$(VERSION)' || { echo 'The tag is not v$(VERSION).' >&2; exit 2; }
	$(VENV)/bin/python -m pip --disable-pip-version-check wheel -q --no-deps --wheel-dir dist .

STACKS := pytorch
BUILDX := docker buildx
images: $(TRAINMARK) ## Build and verify the GPU images of STACKS, and publish them if REGISTRY is given
	$(TRAINMARK) build --device cuda $(call option,--push --registry,$(call given,REGISTRY)) $(STACKS) $(ARGS)

ARCHITECTURES := amd64 arm64
join-images: $(TRAINMARK) ## Publish under REGISTRY what `images` put under REGISTRY/amd64 and REGISTRY/arm64
	@test -n '$(call given,REGISTRY)' || { echo 'Give REGISTRY=HOST/PATH.' >&2; exit 2; }
	for stack in $(STACKS); do \
		name=$$($(VENV)/bin/python -c 'import sys; from trainmark.catalog.stacks import find_stack; \
			from trainmark.engines.sources import published_name; \
			print(published_name(find_stack(sys.argv[1]), "cuda", "/"))' $$stack) && \
		$(BUILDX) imagetools create --tag $(REGISTRY)$$name --tag $(REGISTRY)$${name%-*} \
			$(ARCHITECTURES:%=$(REGISTRY)/%$$name) || exit; done

$(TRAINMARK): pyproject.toml docker/runner/requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Trainmark needs Python 3.10 or newer. Name one with PYTHON=.")'
	@echo 'Making $(VENV).' >&2
	@$(PYTHON) -m venv $(VENV)
	@$(PIP) --require-hashes --no-deps -r docker/runner/requirements.txt
	@$(PIP) --no-deps --editable .
	@touch $@

$(VENV)/dev: $(TRAINMARK) requirements-dev.txt docker/pytorch/requirements.txt
	@echo 'Installing the test tools and PyTorch. This takes minutes, once.' >&2
	@$(PIP) --require-hashes --no-deps -r docker/host/uv.txt
	@for lock in $(filter %.txt,$^); do $(VENV)/bin/python -c 'import sys; \
		from trainmark.engines.images.environment import install_lock; install_lock(*sys.argv[1:])' \
		$(VENV)/bin/python $$lock || exit; done
	@touch $@
