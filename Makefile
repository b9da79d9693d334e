# Shortcuts over CMake. `make` installs nothing; test, demo and lint install what they lack.
#
#   make         build/moebit and the libraries
#   make test    run the tests
#   make demo    run a layer of real size on every backend and compare the bits
#   make lint    clang-format, clang-tidy, ruff and mypy
#   make clean   remove what was compiled

BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=
CTEST_FLAGS ?=

BUILD_PACKAGES = gcc g++ libc6-dev make cmake pkg-config libjansson-dev zlib1g-dev
TEST_PACKAGES = $(BUILD_PACKAGES) libopenblas-dev libcmocka-dev libmpfr-dev
LINT_PACKAGES = $(TEST_PACKAGES) clang-format clang-tidy libomp-dev python3-venv
LINT_ENV = $(abspath $(BUILD))/lint-env

# Configuring every time finds the packages that were installed since the last time.
CONFIGURE = cmake -S . -B "$(BUILD)" $(CMAKE_FLAGS)
COMPILE = MAKEFLAGS=-s cmake --build "$(BUILD)" --parallel $(JOBS)

.PHONY: all test demo lint clean
.NOTPARALLEL:

all:
	@command -v cmake >/dev/null || { echo "CMake is missing; 'make demo' installs it" >&2; exit 1; }
	$(CONFIGURE)
	$(COMPILE)

test:
	@sh scripts/install-packages.sh $(TEST_PACKAGES)
	$(CONFIGURE)
	$(COMPILE)
	ctest --test-dir "$(BUILD)" --parallel $(JOBS) --output-on-failure --no-tests=error $(CTEST_FLAGS)

demo:
	@sh scripts/install-packages.sh $(BUILD_PACKAGES)
	$(CONFIGURE)
	$(COMPILE) --target moebit_cli example_demo
	"$(BUILD)/examples/demo"

lint:
	@sh scripts/install-packages.sh $(LINT_PACKAGES)
	$(CONFIGURE)
	test -x "$(LINT_ENV)/bin/pip" || python3 -m venv "$(LINT_ENV)"
	"$(LINT_ENV)/bin/pip" install --quiet --disable-pip-version-check -r scripts/lint-requirements.txt
	PATH="$(LINT_ENV)/bin:$$PATH" sh scripts/lint.sh "$(BUILD)" $(JOBS)

clean:
	if [ -f "$(BUILD)/CMakeCache.txt" ]; then $(COMPILE) --target clean; fi
