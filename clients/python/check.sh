#!/usr/bin/env bash
# Lints, type-checks and tests the package and examples/langgraph, in an environment of their own
# under target/real. Needs Python 3.11 or later, and bubblewrap on Linux. Arguments go to pytest.
#
#   BULKHEAD=target/debug/bulkhead clients/python/check.sh
set -euo pipefail
[[ -f "${BULKHEAD:-}" && -x "$BULKHEAD" ]] || {
  echo "Set BULKHEAD to the path of the binary." >&2
  exit 2
}
[[ "$BULKHEAD" == /* ]] || BULKHEAD="$PWD/$BULKHEAD"
export BULKHEAD
cd "$(dirname "$0")/../.."
# shellcheck source=/dev/null
source tests/real/install.sh

package=clients/python
example=examples/langgraph

install_client() {
  install_venv "$1" --requirement "$package/requirements-check.txt" --editable "${package}[langchain]"
}
# An editable install holds the checkout's path.
pins="$PWD $(cat "$package"/{pyproject.toml,requirements-check.txt} "$example/requirements.txt")"
once py-client "$pins" install_client
# For the example's sandbox.
[[ "$OSTYPE" != linux* ]] || need bwrap bubblewrap
# shellcheck disable=SC2154 # install.sh sets it.
venv="$work/py-client"
PATH="$venv/bin:$PATH"

ruff check --no-cache --config "$package/pyproject.toml" "$package" "$example"
ruff format --no-cache --config "$package/pyproject.toml" --check "$package" "$example"
MYPYPATH=tests/real mypy --strict --cache-dir "$venv/mypy" "$package"/{src,tests} "$example"/*.py
exec pytest --config-file "$package/pyproject.toml" --rootdir . -o "cache_dir=$venv/pytest" \
  -o "testpaths=$package/tests $example" "$@"
