#!/usr/bin/env bash
# Makes a wheel with the command and the Python client, and an archive with the command alone.
# Needs Linux, python3 and binutils. It publishes nothing.
#
#   packaging/build.sh                  builds the optimised binary, and writes to target/dist
#   packaging/build.sh BINARY [FOLDER]  packs that binary
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
binary="${1:-${CARGO_TARGET_DIR:-$checkout/target}/lto/bulkhead}"
dist="${2:-$checkout/target/dist}"
[[ $# -gt 0 ]] || (cd "$checkout" && cargo build --locked --profile lto --package host)
[[ -f "$binary" && -x "$binary" ]] || {
  echo "$binary is not a program. Give the path of a bulkhead binary, or none to build one." >&2
  exit 2
}

tools="$checkout/target/packaging"
[[ -d "$tools" ]] || python3 -m venv "$tools"
"$tools/bin/pip" install --quiet --disable-pip-version-check \
  --requirement "$checkout/packaging/requirements.txt"

stage="$(mktemp -d)"
trap 'rm -rf "$stage"' EXIT
version="$("$binary" --version)"
name="bulkhead-${version##* }-$(uname -m)-linux"
mkdir "$stage/$name" "$stage/wheel" "$stage/done"
strip --strip-debug -o "$stage/$name/bulkhead" "$binary"
cp "$checkout"/LICENSE-* "$stage/$name"
tar --create --gzip --owner 0 --group 0 --file "$stage/done/$name.tar.gz" --directory "$stage" "$name"

cp -r "$checkout"/clients/python/{pyproject.toml,README.md,src} "$checkout"/LICENSE-* "$stage/wheel"
mv "$stage/$name/bulkhead" "$stage/wheel"
printf '\n[tool.hatch.build.targets.wheel.shared-scripts]\nbulkhead = "bulkhead"\n' \
  >>"$stage/wheel/pyproject.toml"
(cd "$stage/wheel" && "$tools/bin/hatchling" build --target wheel >/dev/null)
# It tags the wheel with the oldest glibc that the binary runs on.
PATH="$tools/bin:$PATH" auditwheel repair --wheel-dir "$stage/done" "$stage"/wheel/dist/*.whl

mkdir -p "$dist"
mv --verbose "$stage"/done/* "$dist"
