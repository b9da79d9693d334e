name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    name: ${{ matrix.step }}
    strategy:
      fail-fast: false
      matrix:
        step: [lint, test, python, vllm, sanitizers, threads, memcheck, aarch64]
    runs-on: ubuntu-latest
    container: debian:12 # its clang-format and clang-tidy are version 14, which the linters expect
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # So that every file is compiled and linted. Tests that need a GPU report themselves as skipped.
      - name: Install the CUDA Toolkit
        if: matrix.step == 'test' || matrix.step == 'lint'
        env:
          REPOSITORY: https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64
        run: |
          sh scripts/install-packages.sh ca-certificates curl
          curl --fail --silent --show-error -o /tmp/keyring.deb "$REPOSITORY/cuda-keyring_1.1-1_all.deb"
          dpkg --install /tmp/keyring.deb
          sh scripts/install-packages.sh cuda-minimal-build-13-0 libcublas-dev-13-0
          echo /usr/local/cuda-13.0/bin >>"$GITHUB_PATH"
      - run: .ci/run ${{ matrix.step }}
