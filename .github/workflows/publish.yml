name: Publish

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: python -m pip install build twine
      - name: Build each distribution, at the tag's version
        run: |
          for folder in . plugins/*; do
            name=$(basename "$folder")
            if [ "$folder" = . ]; then name=vitimm-core; fi
            python -m build --outdir "dist/$name" "$folder"
            if [ ! -f "dist/$name/${name//-/_}-${GITHUB_REF_NAME#v}.tar.gz" ]; then
              echo "::error::The version in $folder/pyproject.toml is not that of the tag $GITHUB_REF_NAME."
              exit 1
            fi
          done
      - run: python -m twine check --strict dist/*/*
      - uses: actions/upload-artifact@v7
        with:
          name: distributions
          path: dist
          if-no-files-found: error

  # These two jobs alone can publish, and they run none of the project's code.
  # The core goes first: a plugin must never depend on a name that a stranger could still take.
  core:
    needs: [test, build]
    runs-on: ubuntu-latest
    environment: pypi-vitimm-core
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: distributions
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: dist/vitimm-core

  plugins:
    needs: core
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        name: [vitimm-clinical, vitimm-medications, vitimm-ecg, vitimm-cxr]
    # PyPI takes only one pending publisher for each workflow and environment.
    environment: pypi-${{ matrix.name }}
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: distributions
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: dist/${{ matrix.name }}
