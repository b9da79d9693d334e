# Shortcuts over CMake. `make` installs nothing; the other targets install what they lack.
#
#   make                  build/moebit and the libraries
#   make test             run the tests
#   make demo             run a layer of real size on every backend, compare bits, diagnose a fault
#   make test-python      test the Python package
#   make test-vllm        test under the real vLLM, in an environment of its own
#   make test-sanitizers  test a build by Clang under ASan and UBSan, with no CUDA, MPI or OpenMP
#   make test-threads     test the CPU backend under ThreadSanitizer
#   make test-memcheck    test under Valgrind
#   make test-aarch64     test a build for AArch64 under QEMU
#   make lint             clang-format, clang-tidy, ruff and mypy
#   make fuzz             run each libFuzzer target under ASan and UBSan
#   make record           store the hashes of results and the lists of public names anew
#   make packages         install the system packages of all these
#   make clean            remove what was compiled

BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=
CTEST_FLAGS ?=
FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?=

# The slower ways to run take a part of the tests. Set one of these to nothing for all of them.
SANITIZER_TESTS ?= -E '^(core_moe|core_dot|judge_mutations|selftest_cpu|vectors_ref)$$'
MEMCHECK_TESTS ?= -R '^(hashes_avx2|files_1_.|core_errors|case_case|checkpoint_import|comm_lost)$$'
AARCH64_TESTS ?= -R '^(hashes_ref|hashes_portable|files_1_.|case_host_state)$$'

BUILD_PACKAGES = gcc g++ libc6-dev make cmake ninja-build pkg-config libjansson-dev
TEST_PACKAGES = $(BUILD_PACKAGES) libopenblas-dev libcmocka-dev libmpfr-dev locales openmpi-bin \
  python3 qemu-user zlib1g-dev
LINT_PACKAGES = $(TEST_PACKAGES) clang-format clang-tidy libomp-dev python3-venv
CLANG_PACKAGES = $(TEST_PACKAGES) clang libclang-rt-dev
THREAD_PACKAGES = $(CLANG_PACKAGES) libomp-dev
AARCH64_PACKAGES = $(TEST_PACKAGES) gcc-aarch64-linux-gnu libc6-dev-arm64-cross
AARCH64_LIBRARIES = libjansson-dev libjansson4 libcmocka-dev libcmocka0 libmpfr-dev libmpfr6 \
  libgmp-dev libgmp10

SANITIZE = -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
BARE_CLANG = -DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=None \
  -DMOEBIT_CUDA=OFF -DMOEBIT_OPENMP=OFF
MEMCHECK_LOGS = "$(BUILD)"/Testing/Temporary/MemoryChecker.*.log
LINT_ENV = $(abspath $(BUILD))/lint-env

INSTALL = @sh scripts/install-packages.sh
# Each takes a build folder. Configuring every time finds the packages that were installed since
# the last time. Ninja keeps all cores busy across targets, where Make waits for each to end.
configure = env $$(command -v ninja >/dev/null && echo CMAKE_GENERATOR=Ninja) \
  cmake -S . -B "$(1)" $(CMAKE_FLAGS)
compile = MAKEFLAGS=-s cmake --build "$(1)" --parallel $(JOBS)
# Threads that spin while they wait would starve the tests that run beside them.
ctest = OMP_WAIT_POLICY=passive ctest --test-dir "$(1)" --parallel $(JOBS) --output-on-failure \
  --no-tests=error

.PHONY: all test demo test-python test-vllm test-sanitizers test-threads test-memcheck test-aarch64 \
  lint fuzz record packages clean
.NOTPARALLEL:

all:
	@command -v cmake >/dev/null || { echo "CMake is missing; 'make demo' installs it" >&2; exit 1; }
	$(call configure,$(BUILD))
	$(call compile,$(BUILD))

test:
	$(INSTALL) $(TEST_PACKAGES)
	$(call configure,$(BUILD))
	$(call compile,$(BUILD))
	$(call ctest,$(BUILD)) $(CTEST_FLAGS)

# CUDA takes most of a build's time, so the demo leaves it out where no GPU could run it.
demo:
	$(INSTALL) $(BUILD_PACKAGES)
	$(call configure,$(BUILD)) $$(nvidia-smi -L >/dev/null 2>&1 || echo -DMOEBIT_SKIP_CUDA_ONCE=ON)
	$(call compile,$(BUILD)) --target moebit_tools moebit_cli example_demo
	"$(BUILD)/examples/demo"

test-python:
	$(INSTALL) $(TEST_PACKAGES)
	$(call configure,$(BUILD))
	$(call compile,$(BUILD)) --target moebit_tools moebit_cli
	sh python/tests/run.sh "$(BUILD)"

test-vllm:
	$(INSTALL) $(BUILD_PACKAGES)
	sh tests/vllm/run.sh "$(BUILD)"

test-sanitizers:
	$(INSTALL) $(CLANG_PACKAGES)
	$(call configure,$(BUILD)-sanitizers) $(BARE_CLANG) -DMOEBIT_MPIRUN=OFF \
	  -DCMAKE_C_FLAGS="$(SANITIZE)" -DCMAKE_CXX_FLAGS="$(SANITIZE)"
	$(call compile,$(BUILD)-sanitizers)
	$(call ctest,$(BUILD)-sanitizers) $(SANITIZER_TESTS) $(CTEST_FLAGS)

# The sanitizer cannot see libgomp's barriers. Clang's libomp loads Archer, which tells it of them.
test-threads:
	$(INSTALL) $(THREAD_PACKAGES)
	$(call configure,$(BUILD)-threads) $(BARE_CLANG) -DMOEBIT_TOOLS=OFF -DMOEBIT_OPENMP=ON \
	  -DCMAKE_REQUIRE_FIND_PACKAGE_OpenMP=ON \
	  -DCMAKE_C_FLAGS="-O1 -g1 -fsanitize=thread -DMOEBIT_EXPOSE_RACES"
	$(call compile,$(BUILD)-threads) --target $(addprefix test_cpu_,context gemm layer nvfp4 packed stages)
	export TSAN_OPTIONS="halt_on_error=1 suppressions='$(CURDIR)/tests/cpu/tsan.supp'"; \
	  $(call ctest,$(BUILD)-threads) -R '^cpu_' $(CTEST_FLAGS)

# CTest passes a test in which Valgrind finds something, so the logs must be empty too.
test-memcheck:
	$(INSTALL) $(TEST_PACKAGES) valgrind
	$(call configure,$(BUILD))
	$(call compile,$(BUILD))
	rm -f $(MEMCHECK_LOGS)
	$(call ctest,$(BUILD)) -T memcheck $(MEMCHECK_TESTS) $(CTEST_FLAGS)
	! grep -H . $(MEMCHECK_LOGS)

test-aarch64:
	$(INSTALL) $(AARCH64_PACKAGES)
	sh scripts/unpack-arm64.sh "$(BUILD)-aarch64/root" $(AARCH64_LIBRARIES)
	$(call configure,$(BUILD)-aarch64) --toolchain cmake/aarch64.cmake -DMOEBIT_CUDA=OFF \
	  -DCMAKE_FIND_ROOT_PATH="$(abspath $(BUILD))-aarch64/root"
	$(call compile,$(BUILD)-aarch64)
	$(call ctest,$(BUILD)-aarch64) $(AARCH64_TESTS) $(CTEST_FLAGS)

lint:
	$(INSTALL) $(LINT_PACKAGES)
	$(call configure,$(BUILD))
	test -x "$(LINT_ENV)/bin/pip" || python3 -m venv "$(LINT_ENV)"
	"$(LINT_ENV)/bin/pip" install --quiet --disable-pip-version-check --no-compile \
	  -r scripts/lint-requirements.txt
	PATH="$(LINT_ENV)/bin:$$PATH" sh scripts/lint.sh "$(BUILD)" $(JOBS)

fuzz:
	$(INSTALL) $(CLANG_PACKAGES)
	$(call configure,$(BUILD)-fuzz) $(BARE_CLANG) -DMOEBIT_FUZZ=ON \
	  -DCMAKE_C_FLAGS="$(SANITIZE) -fsanitize=fuzzer-no-link"
	$(call compile,$(BUILD)-fuzz) --target fuzzers
	sh fuzz/run.sh "$(BUILD)-fuzz" $(FUZZ_SECONDS) $(FUZZ_TARGETS)

record:
	$(INSTALL) $(TEST_PACKAGES)
	$(call configure,$(BUILD))
	$(call compile,$(BUILD)) --target record moebit_cli
	MOEBIT_RECORD=1 sh python/tests/run.sh "$(BUILD)" tests/frozen

packages:
	$(INSTALL) $(sort $(LINT_PACKAGES) $(THREAD_PACKAGES) $(AARCH64_PACKAGES)) valgrind

clean:
	for build in "$(BUILD)" $(foreach kind,sanitizers threads aarch64 fuzz,"$(BUILD)-$(kind)"); do \
	  if [ -f "$$build/CMakeCache.txt" ]; then $(call compile,$$build) --target clean; fi; \
	done
