#!/bin/sh
# Builds guest.wasm from guest/app.py. The toolchain goes into .venv.
set -eu
cd "$(dirname "$0")"

[ -x .venv/bin/pip ] || python3 -m venv --clear .venv
.venv/bin/pip install --quiet --disable-pip-version-check -r requirements.txt

# Only editors and type checkers read these.
rm -rf bindings
.venv/bin/componentize-py --quiet -d wit -w guest bindings bindings

VIRTUAL_ENV="$PWD/.venv" .venv/bin/componentize-py -d wit -w guest \
  componentize -p guest app -o guest.wasm
