# Copy to .github/workflows/nightly.yml. It needs a runner of your own: timings on shared runners
# say little, and the history lives in that runner's home folder, outside the checkout.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

# Two nights at once would slow each other's benchmarks.
concurrency: truestep-nightly

jobs:
  nightly:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - name: Install
        # Your project, with truestep and the stack among its dependencies.
        run: python3 -m venv .venv && .venv/bin/pip install .
      - name: Run the night
        run: >
          .venv/bin/truestep nightly --target gpu --require-hardware
          --history "$HOME/truestep-history" --with-version "commit=${GITHUB_SHA::10}"
          --html out/report.html --junit-xml out/junit.xml --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: truestep-report
          path: out/
