name: Release

# A tag drafts a release. A run started by hand only builds and tests.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        # Each builds natively, so that what it built can be run.
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      # On Debian 12, whose C library is older than the runner's.
      - name: Build
        run: docker build --target binary --output target/built .

      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: test "$(target/built/millrace --version)" = "millrace ${GITHUB_REF_NAME#v}"

      - name: Package
        env:
          MAINTAINER: ${{ vars.MAINTAINER || format('{0} <{0}@users.noreply.github.com>', github.repository_owner) }}
        run: |
          packaging/debian/build target/built/millrace target/dist
          version=$(target/built/millrace --version | cut -d ' ' -f 2)
          cp LICENSE target/built
          tar -czf "target/dist/millrace-$version-$(uname -m)-linux.tar.gz" -C target/built millrace LICENSE

      - name: Test the package
        run: |
          tests/install/package target/dist/*.deb
          sudo tests/install/three-machines target/dist/*.deb

      - name: Test the Compose file
        run: |
          echo "CLUSTER_SECRET=$(openssl rand -hex 32)" >.env
          docker compose up --wait || { docker compose logs; exit 1; }
          target/built/millrace loadgen -b 127.0.0.1:9092 --rate 2000 --duration 5s
          docker compose down --volumes

      - uses: actions/upload-artifact@v5
        with:
          name: dist-${{ matrix.runner }}
          path: target/dist
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          pattern: dist-*
          merge-multiple: true

      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum millrace* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes millrace* SHA256SUMS
