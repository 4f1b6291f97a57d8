#!/usr/bin/env bash
# Rebuilds the committed guests, byte for byte the same in any folder.
# With --check it changes nothing, and fails if a committed guest differs from its source.
set -euo pipefail
cd "$(dirname "$0")/.."
mode="${1:-}"

rustup target list --installed | grep -x wasm32-wasip2 >/dev/null || rustup target add wasm32-wasip2
cargo fetch --locked --manifest-path guests/Cargo.toml
cargo fetch --locked --manifest-path tests/guests/Cargo.toml

# Panic messages carry source paths, which differ between machines.
commit="$(rustc -vV | sed -n 's/^commit-hash: //p')"
flags="--remap-path-prefix=$(rustc --print sysroot)/lib/rustlib/src/rust=/rustc/$commit"
for registry in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*; do
  flags+=$'\x1f'"--remap-path-prefix=$registry=/registry"
done
export CARGO_ENCODED_RUSTFLAGS="$flags"
export CARGO_TARGET_DIR="$PWD/target/guests"

fresh="$(mktemp -d)"
trap 'rm -rf "$fresh"' EXIT

agent_build() {
  cargo build --locked --release --target wasm32-wasip2 --manifest-path guests/Cargo.toml -p agent "${@:2}"
  cp "$CARGO_TARGET_DIR/wasm32-wasip2/release/agent.wasm" "$1"
}

# Builds the workspace in $1 and handles what this build made, not what older ones left behind.
build() {
  local folder="$1" out="$fresh/$1"
  shift
  mkdir -p "$out"
  cargo build --locked --release --target wasm32-wasip2 --manifest-path "$folder/Cargo.toml" \
    --message-format json-render-diagnostics "$@" |
    grep -o '"[^"]*\.wasm"' | tr -d '"' | while read -r wasm; do cp "$wasm" "$out/"; done

  if [[ "$folder" == guests ]]; then
    agent_build "$out/agent-bare.wasm" --no-default-features
    agent_build "$out/agent-writing.wasm" --features remember
  fi

  if [[ "$mode" == --check ]]; then
    diff <(cd "$folder" && cksum ./*.wasm) <(cd "$out" && cksum ./*.wasm) || {
      echo "$folder/*.wasm differ from their source. Run guests/build.sh and commit the result." >&2
      exit 1
    }
  else
    rm -f "$folder"/*.wasm
    install -m 644 "$out"/*.wasm "$folder/"
  fi
}

build guests --lib --examples
build tests/guests --examples
