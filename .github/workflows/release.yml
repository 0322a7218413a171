# Publishes a release when a tag such as v0.2.0 is pushed. A run that is started by hand only builds and tests.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - { processor: x86_64, runner: ubuntu-24.04, parts: source x86_64 }
          - { processor: aarch64, runner: ubuntu-24.04-arm, parts: aarch64 }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Check that the tag names the version
        if: github.event_name == 'push'
        run: grep --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: scripts/release ${{ matrix.parts }}
      - run: scripts/test-release ${{ matrix.processor }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.processor }}
          path: dist/unshard-*

  publish:
    if: github.event_name == 'push'
    needs: build
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      contents: write # To make the release's page.
      id-token: write # PyPI trusts this workflow, so there is no secret to keep.
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Set the Python packages apart from the command's archives
        run: mkdir python && cp dist/*.whl "dist/unshard-${GITHUB_REF_NAME#v}.tar.gz" python
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: python
      - name: Make the release's page
        working-directory: dist
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum unshard-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes unshard-* SHA256SUMS
