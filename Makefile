# Each target sets up what it needs in .venv, build/ and dist/, and touches nothing else in the checkout.
PYTHON ?= python3
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
QUANTIZE ?= nvfp4
PROMPT ?= Why is the sky blue? Answer in two sentences.
WARNINGS_AS_ERRORS ?= OFF
export CLANG_TIDY ?= $(if $(shell command -v clang-tidy-22),clang-tidy-22,clang-tidy)

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH):/usr/local/cuda/bin

# Compiling CUDA takes minutes, so by default it is done only where there is a GPU. CUDA=ON or OFF overrides.
# A wheel is for other machines, so it gets CUDA whatever this one has.
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep '^GPU')
CUDA ?= $(if $(filter wheel,$(MAKECMDGOALS)),ON,$(if $(HAS_GPU),AUTO,OFF))
# How many tests run at once. An engine takes most of a GPU's free memory, so tests cannot share one.
JOBS ?= $(if $(HAS_GPU),1,$(shell cores=$$(nproc); echo $$((cores < 8 ? cores : 8))))

TESTS := $(if $(filter test lint,$(MAKECMDGOALS)),ON,OFF)
DEFINES := NYBBLE_CUDA=$(CUDA);NYBBLE_TESTS=$(TESTS);NYBBLE_WARNINGS_AS_ERRORS=$(WARNINGS_AS_ERRORS)
BUILD_REQUIREMENTS := $(shell sed -n '/^requires = /{s/.*\[//; s/\]//; s/", "/" "/g; p;}' pyproject.toml)
# Only its headers are used, so its own requirements are left out, and pip is told not to warn of that.
CUTLASS := $(filter "nvidia-cutlass%,$(BUILD_REQUIREMENTS))
NATIVE_SOURCES := CMakeLists.txt $(shell find cmake nybble python/bindings tests -type f -not -path 'tests/python/*')
# Bytecode is written at the first import, since most of torch and transformers is never imported. Many
# containers forbid that, and each of the hundreds of programs that the tests start would compile again.
PIP_INSTALL := "$(BIN)/python" -m pip install --disable-pip-version-check --no-compile --no-warn-conflicts
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test check lint install wheel clean FORCE

run: export NYBBLE_PROMPT := $(value PROMPT)
run: install
	@"$(BIN)/nybble" run "$(MODEL)" $(if $(QUANTIZE),--quantize $(QUANTIZE)) --max-tokens 256 -p "$$NYBBLE_PROMPT"

# ctest counts a program whose cases skip as passed, so the skips are listed from its log.
# One pytest worker runs a whole file, whose tests share servers and models.
# Without huge pages, torch spends a third of a trained model's test on page faults.
test: export THP_MEM_ALLOC_ENABLE := 1
test: install
	"$(BIN)/ctest" --test-dir build/dev --output-on-failure --no-tests=error --parallel $(JOBS)
	@sed -n '/: Skipped$$/{n; p;}' build/dev/Testing/Temporary/LastTest.log | sort | uniq -c | sed 's/^ */SKIPPED C++ cases: /'
	"$(BIN)/python" -m pytest $(if $(filter 1,$(JOBS)),,--numprocesses $(JOBS) --dist loadfile)

check: .venv/.extras
	.ci/lint

lint: check install
	"$(BIN)/python" .ci/check_wgmma.py build/dev
	"$(BIN)/python" .ci/check_architectures.py build/dev
	"$(BIN)/python" .ci/clang_tidy.py build/dev

install: .venv/.installed

# Without CUDAARCHS the build holds every GPU's code. auditwheel tags it for the oldest glibc that it can run on.
wheel: .venv/.tools
	@[ "$(CUDA)" = OFF ] || command -v "$${CUDACXX:-nvcc}" >/dev/null || \
	  { echo "make wheel needs nvcc. CUDA=OFF builds a wheel for the CPU alone." >&2; exit 1; }
	@$(PIP_INSTALL) --quiet 'auditwheel>=6.3' patchelf >&2
	@echo "Building the wheel (CUDA=$(CUDA))." >&2
	@rm -rf build/untagged dist/nybble-*.whl
	@env -u CUDAARCHS SKBUILD_BUILD_DIR=build/wheel SKBUILD_CMAKE_DEFINE='$(DEFINES)' \
	  "$(BIN)/python" -m pip wheel --disable-pip-version-check --quiet --no-build-isolation --no-deps --wheel-dir build/untagged .
	@"$(BIN)/python" -m auditwheel repair --wheel-dir dist build/untagged/*.whl

clean:
	rm -rf .venv build dist

.venv/.tools: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "nybble needs Python 3.10 or later: set PYTHON")'
	@echo "Setting up .venv" >&2
	@$(PYTHON) -m venv .venv >&2
	@$(PIP_INSTALL) --quiet cmake ninja $(filter-out $(CUTLASS),$(BUILD_REQUIREMENTS)) >&2
	@$(PIP_INSTALL) --quiet --no-deps $(CUTLASS) >&2
	@touch $@

# What the tests and checks import. pip installs extras only with the package, so that goes in unbuilt.
.venv/.extras: .venv/.tools
	@rm -f .venv/.installed
	@SKBUILD_WHEEL_CMAKE=false SKBUILD_WHEEL_PLATLIB=true \
	  $(PIP_INSTALL) --quiet --no-build-isolation --editable '.[test,lint]' >&2
	@touch $@

# Rewritten only when the options change, which then causes a rebuild.
.venv/.defines: FORCE | .venv/.tools
	@echo '$(DEFINES)' | cmp -s - $@ || echo '$(DEFINES)' > $@

# One build folder serves the extension module and the C++ tests, so the library is compiled once.
.venv/.installed: .venv/.tools .venv/.defines $(if $(filter ON,$(TESTS)),.venv/.extras) $(NATIVE_SOURCES)
	@if [ -n "$(HAS_GPU)" ] && [ "$(CUDA)" = AUTO ] && ! command -v "$${CUDACXX:-nvcc}" >/dev/null; then \
	  echo "There is a GPU but no nvcc, so nybble will use the CPU. Install the CUDA toolkit and 'make clean' to change that." >&2; fi
	@echo "Building nybble (CUDA=$(CUDA)). The first build takes a few minutes." >&2
	@SKBUILD_BUILD_DIR=build/dev SKBUILD_CMAKE_DEFINE='$(DEFINES)' \
	  $(PIP_INSTALL) --quiet --no-build-isolation --editable . >&2
	@touch $@
