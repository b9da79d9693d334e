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
    # The image has nvcc, so every kernel is compiled; tests that need a GPU skip. Its default
    # clang-format and clang-tidy are version 14, which the linters expect.
    runs-on: ubuntu-latest
    container: nvidia/cuda:13.0.1-devel-ubuntu22.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: .ci/run
