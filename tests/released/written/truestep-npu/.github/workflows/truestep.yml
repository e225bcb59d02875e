name: truestep
on: [push, pull_request]

jobs:
  suites:
    runs-on: ubuntu-latest # or a runner that has your device
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        env:
          TRUESTEP_URL: ${{ vars.TRUESTEP_URL }}
        run: pip install "git+${TRUESTEP_URL:?set this repository variable to the git URL of truestep}" .
      - run: pytest
      - run: truestep run --target npu -n auto --truestep-html report.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: report.html
