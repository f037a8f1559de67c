name: Pull request

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  test:
    runs-on: ${{ matrix.machine }}
    strategy:
      fail-fast: false
      matrix:
        machine: [ubuntu-latest]
        python: ["3.11", "3.12", "3.13"]
        include:
          - {machine: ubuntu-24.04-arm, python: "3.12"}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run
      - uses: actions/upload-artifact@v6
        if: failure()
        with:
          name: reports-${{ matrix.machine }}-${{ matrix.python }}
          path: reports/latest/
