# make run [DATA=directory] [RECIPE=pipelines/x.toml]  images to scores, model and report
# make extract [DATA=directory] [BACKBONE=proposed]    images to a store in features/
# make classify [HEAD=lightgbm] [THREADS=4]            the store extracted last, or STORE=file.h5
# make benchmark [DATA=directory]                      the paper's table of timings
# make test                                            and make test-slow for the rest
# make install [EXTRAS=timm,slides]                    every dependency, TensorFlow included
# ARGS passes further flags, and EXTRAS=timm,slides installs extras.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FEATBOOST := $(BIN)/featboost
MAKEFILE := $(lastword $(MAKEFILE_LIST))
PROJECT := $(dir $(MAKEFILE))
LOCK := $(PROJECT)requirements.lock
PYTHON_VERSION := $(shell cat $(PROJECT).python-version)
LOCAL_UV := .uv/bin/uv
UV ?= $(LOCAL_UV)
export UV_COMPILE_BYTECODE ?= 1
TEST_EXTRAS := test,slides,tables,cluster,serve

# Only the command line sets these: shells often have a DATA or a HEAD of their own.
DATA :=
RECIPE :=
BACKBONE :=
HEAD :=
THREADS :=
STORE :=
ARGS :=
EXTRAS :=

$(foreach name,data recipe backbone head threads store args extras,\
  $(if $(filter command line,$(origin $(name))),$(error Write $(name)= in capitals)))

comma := ,
quoted = '$(subst ','\'',$(value $(1)))'
argument = $(if $(value $(1)),$(call quoted,$(1)))
option = $(if $(value $(2)),$(1) $(call quoted,$(2)))
installed = $(VENV)/.installed-$(subst $(comma),+,$(1))
READY := $(call installed,$(EXTRAS))
TENSORFLOW := $(call installed,tensorflow)
COMMON = $(call option,--threads,THREADS) $(ARGS)
EXTRACTOR = $(call option,--backbone,BACKBONE)

# TensorFlow is most of the install, and few runs import it. One that lacks it exits with status 3.
run_featboost = $(FEATBOOST) $(1) || { status=$$?; [ $$status = 3 ] || exit $$status; \
	$(MAKE) --no-print-directory -f $(MAKEFILE) $(TENSORFLOW) && $(FEATBOOST) $(1); }

.PHONY: run extract classify benchmark benchmark-gpu performance accuracy weights reference test \
	test-slow lint install lock environment help

run: $(READY)
	@$(call run_featboost,run $(call argument,RECIPE) $(call option,--data,DATA) $(EXTRACTOR) \
		$(call option,--store,STORE) $(call option,--head,HEAD) $(COMMON))

extract: $(READY)
	@$(call run_featboost,extract $(call argument,DATA) $(EXTRACTOR) $(call option,-o,STORE) $(COMMON))

# Given DATA or BACKBONE, the store is theirs, and `run` finds it and brings it up to date.
ifneq ($(value DATA)$(value BACKBONE),)
classify: run
else
classify: $(READY)
	@store=$(call quoted,STORE); store=$${store:-$$(ls -t features/*.h5 2>/dev/null | head -n 1)}; \
	[ -n "$$store" ] || { echo 'error: features/ holds no store. Run `make extract` first.' >&2; exit 1; }; \
	$(FEATBOOST) classify "$$store" $(call option,--head,HEAD) $(COMMON)
endif

benchmark: $(READY) $(TENSORFLOW)
	@$(FEATBOOST) benchmark $(call argument,DATA) $(call option,--backbones,BACKBONE) \
		$(call option,--heads,HEAD) $(COMMON)

benchmark-gpu: $(call installed,timm$(comma)gpu)
	$(BIN)/python benchmarks/gpu.py $(call argument,DATA) $(ARGS)

performance: $(call installed,$(TEST_EXTRAS)$(comma)timm$(comma)int8$(comma)benchmarks) $(TENSORFLOW)
	$(BIN)/python benchmarks/performance.py $(call argument,DATA) $(ARGS)

accuracy: $(call installed,timm) $(TENSORFLOW)
	$(BIN)/python benchmarks/performance.py $(call argument,DATA) --only accuracy $(ARGS)

weights: $(call installed,timm$(comma)pretraining)
	$(BIN)/python pretraining/distill.py $(ARGS)

reference: $(READY)
	$(BIN)/python docs/reference.py

test: MARKED := not slow
test-slow: MARKED := slow
test test-slow: $(call installed,$(TEST_EXTRAS)) $(READY) $(TENSORFLOW)
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m '$(MARKED)' $(ARGS)

lint: $(call installed,$(TEST_EXTRAS))
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY) $(TENSORFLOW)

# Resolves every dependency and extra to its latest release, for all platforms.
lock: | $(filter $(LOCAL_UV),$(UV))
	printf 'uv\n' | $(UV) pip compile --quiet setup.cfg - --all-extras --universal --upgrade \
		--python-version $(PYTHON_VERSION) --no-annotate --custom-compile-command 'make lock' -o $(LOCK)

help:
	@sed -n '1,/^$$/s/^# //p' Makefile

# Python starts outside the project, where pyenv does not demand the version in .python-version.
$(LOCAL_UV):
	@(cd / && $(PYTHON) -m venv "$$OLDPWD/.uv") && .uv/bin/pip install --quiet --constraint $(LOCK) uv || { \
		echo "error: $(PYTHON) could not install uv, which installs Python $(PYTHON_VERSION) and featboost." \
		"Check the network and Python's venv module (Debian: python3-venv), or install uv and run: make UV=uv" >&2; exit 1; }

environment: | $(filter $(LOCAL_UV),$(UV))
	@echo "Creating $(VENV) with Python $(PYTHON_VERSION)."
	@$(UV) venv --quiet --clear --python $(PYTHON_VERSION) $(VENV) || { \
		echo "error: could not create $(VENV). Install Python $(PYTHON_VERSION) from python.org or with your" \
		"package manager, put python$(PYTHON_VERSION) on PATH, and run make again." >&2; exit 1; }

# An environment that is missing, or has another Python, is rebuilt.
VENV_VERSION := $(shell $(BIN)/python -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null)
INSTALL_INPUTS := setup.cfg $(LOCK) $(if $(filter $(PYTHON_VERSION),$(VENV_VERSION)),,environment)

# Installs the extras $(1), without the packages $(2). An empty list of extras is valid.
define install_packages
@[ $(UV) != $(LOCAL_UV) ] || $(MAKE) --silent -f $(MAKEFILE) $(LOCAL_UV)
@echo "Installing featboost$(if $(1),[$(1)]) $(if $(2),without,with) TensorFlow into $(VENV)."
@echo $(2) > $(VENV)/excluded.txt
@$(UV) pip install --quiet --python $(BIN)/python --constraints $(LOCK) --build-constraints $(LOCK) \
	--excludes $(VENV)/excluded.txt --editable '.[$(1)]' pip
@touch $@
endef

$(TENSORFLOW): $(INSTALL_INPUTS)
	$(call install_packages)

$(VENV)/.installed-: $(INSTALL_INPUTS)
	$(call install_packages,,tensorflow)

$(VENV)/.installed-%: $(INSTALL_INPUTS)
	$(call install_packages,$(subst +,$(comma),$*),$(if $(findstring cuda,$*),,tensorflow))
