name: Advisories

# Apart from CI, and daily, because a new advisory fails it with no change to the code.
on:
  push:
    branches: [main]
  pull_request:
    paths: [Cargo.lock, deny.toml]
  schedule:
    - cron: "17 5 * * *"

permissions:
  contents: read

jobs:
  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: EmbarkStudios/cargo-deny-action@v2
        with:
          command: check advisories
          arguments: --workspace --all-features --locked
