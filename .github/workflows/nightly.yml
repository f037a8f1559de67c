name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  search:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/cache/restore@v5
        with:
          path: reports
          key: nightly-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: nightly-
      # The link to last night's run is removed, so that the old run is not uploaded if this shard dies.
      - run: rm -f reports/latest
      - run: .ci/nightly shard ${{ matrix.shard }}/4
      # Each shard's artifact contains a folder named after the shard, because download-artifact creates no such folder
      # when only one artifact matches.
      - if: always()
        run: mkdir shards && cp -rL reports/latest shards/shard-${{ matrix.shard }}
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: shard-${{ matrix.shard }}
          path: shards/

  tests:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: .ci/nightly tests

  versions:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/versions

  report:
    needs: search
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/cache/restore@v5
        with:
          path: reports
          key: nightly-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: nightly-
      - uses: actions/download-artifact@v7
        with:
          pattern: shard-*
          path: shards
          merge-multiple: true
      - run: .ci/nightly merge shards/shard-1 shards/shard-2 shards/shard-3 shards/shard-4
      - uses: actions/cache/save@v5
        if: always()
        with:
          path: reports
          key: nightly-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: report
          path: reports/latest/
