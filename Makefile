# Shortcuts over CMake. `make` installs nothing; test, demo and lint install what they lack.
#
#   make         build/moebit and the libraries
#   make test    run the tests
#   make demo    run a layer of real size on every backend, compare the bits, diagnose a fault
#   make lint    clang-format, clang-tidy, ruff and mypy
#   make fuzz    run each libFuzzer target under ASan and UBSan
#   make clean   remove what was compiled

BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=
CTEST_FLAGS ?=
FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?=

BUILD_PACKAGES = gcc g++ libc6-dev make cmake pkg-config libjansson-dev zlib1g-dev
TEST_PACKAGES = $(BUILD_PACKAGES) libopenblas-dev libcmocka-dev libmpfr-dev openmpi-bin
LINT_PACKAGES = $(TEST_PACKAGES) clang-format clang-tidy libomp-dev python3-venv
FUZZ_PACKAGES = $(TEST_PACKAGES) clang libclang-rt-dev
FUZZ_FLAGS = -O1 -g1 -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all
LINT_ENV = $(abspath $(BUILD))/lint-env

# Configuring every time finds the packages that were installed since the last time.
CONFIGURE = cmake -S . -B "$(BUILD)" $(CMAKE_FLAGS)
COMPILE = MAKEFLAGS=-s cmake --build "$(BUILD)" --parallel $(JOBS)

.PHONY: all test demo lint fuzz clean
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

fuzz:
	@sh scripts/install-packages.sh $(FUZZ_PACKAGES)
	cmake -S . -B "$(BUILD)-fuzz" -DMOEBIT_FUZZ=ON -DMOEBIT_CUDA=OFF -DMOEBIT_OPENMP=OFF \
	  -DCMAKE_C_COMPILER=clang -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS="$(FUZZ_FLAGS)" $(CMAKE_FLAGS)
	MAKEFLAGS=-s cmake --build "$(BUILD)-fuzz" --parallel $(JOBS) --target fuzzers
	sh fuzz/run.sh "$(BUILD)-fuzz" $(FUZZ_SECONDS) $(FUZZ_TARGETS)

clean:
	if [ -f "$(BUILD)/CMakeCache.txt" ]; then $(COMPILE) --target clean; fi
