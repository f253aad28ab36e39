# A tag such as v0.1.0 drafts a release with the archives, the packaged crates and their checksums.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # The binary needs at least the glibc version that it was built with: 2.36.
    container: rust:1.100-bookworm
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: chown -R "$(id -u)" .
      - name: Check that the tag matches the crate version
        run: grep -xF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - name: Build, and test each installation method
        run: scripts/check-install
      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ matrix.runner }}
          path: target/dist

  image:
    runs-on: ubuntu-24.04
    defaults:
      run:
        working-directory: deploy
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Build the image, and start it on PostgreSQL
        run: |
          echo "POSTGRES_PASSWORD=$(openssl rand -hex 24)" > .env
          docker compose up --wait
          curl --fail http://127.0.0.1:8080/ready

  draft:
    needs: [build, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          mkdir release
          cp dist-*/*.tar.gz dist-ubuntu-24.04/*.crate release
          cd release
          sha256sum -- *.tar.gz *.crate > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "See CHANGELOG.md." -- *
