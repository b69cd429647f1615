# Copy this to .github/workflows/bundle.yml. It builds the function on every pull request, checks
# the bundle, and shows in the run's summary how it differs from the base branch's.
name: bundle

on: pull_request

permissions:
  contents: read

env:
  TARGET: train:fit
  # A repository variable that says where to get function-bundler: a git URL or a wheel.
  BUNDLER: ${{ vars.BUNDLER }}

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2 # The merge commit and its base.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pipx install "$BUNDLER"
      - name: Build and check
        run: |
          python -m venv .venv && .venv/bin/pip install .
          bundle build "$TARGET" -o "$RUNNER_TEMP/new.tar.gz"
          bundle check "$RUNNER_TEMP/new.tar.gz" --strict --imports --github
      - name: Compare with the base branch
        run: |
          git checkout --quiet HEAD^
          python -m venv --clear .venv && .venv/bin/pip install .
          bundle build "$TARGET" -o "$RUNNER_TEMP/old.tar.gz"
          # 1 only means that they differ.
          bundle diff "$RUNNER_TEMP"/{old,new}.tar.gz --markdown >>"$GITHUB_STEP_SUMMARY" || [ $? = 1 ]
