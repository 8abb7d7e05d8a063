name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        # No names means those that .ci/run always runs. The long sessions run weekly, or by hand.
        sessions: ${{ fromJSON(contains(fromJSON('["push", "pull_request"]'), github.event_name) && '[""]' || '["", "orbax", "package", "keras", "lightning", "formats", "tensorflow", "sweep", "chaos", "servers", "readme", "versions", "rearranged", "finetune", "gpt2"]') }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: .ci/run ${{ matrix.sessions }}
