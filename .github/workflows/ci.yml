name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      # The oldest Rust that the project supports, so that a new release's lints do not fail the build.
      - name: Choose the toolchain
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
          rustup override set "$version"

      - run: .ci/run

      - name: Show the failover report
        if: ${{ !cancelled() && hashFiles('target/reports/failover.md') != '' }}
        run: cat target/reports/failover.md >>"$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: failover-report
          path: target/reports
          if-no-files-found: ignore
