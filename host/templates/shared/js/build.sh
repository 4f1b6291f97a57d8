#!/bin/sh
# Builds guest.wasm from guest/index.js. The toolchain goes into node_modules.
set -eu
cd "$(dirname "$0")"

npm install --include=dev --ignore-scripts --no-audit --no-fund --loglevel=error

# Only editors and type checkers read these.
rm -rf bindings
node_modules/.bin/jco guest-types wit --name guest --out-dir bindings --quiet

node_modules/.bin/jco componentize guest/index.js --wit wit --out guest.wasm --cwd . \
  --backend quickjs --backend-qjs-disable-async
