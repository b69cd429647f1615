# The quick tests on a real Mac. This workflow has not yet been run.
name: macos

on: [push, pull_request]

permissions:
  contents: read

jobs:
  quick-test:
    runs-on: macos-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: scripts/quick-test
