#!/bin/sh
# Builds guest.wasm from guest/lib.rs.
set -eu
cd "$(dirname "$0")"

if [ ! -d "$(rustc --print target-libdir --target wasm32-wasip2)" ]; then
  rustup target add wasm32-wasip2
fi
cargo build --release --target wasm32-wasip2 --target-dir target
cp target/wasm32-wasip2/release/guest.wasm guest.wasm
