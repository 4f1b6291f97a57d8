#!/usr/bin/env bash
# Builds Bulkhead, measures it, and prints a Markdown table. Needs Linux, python3 and GNU time.
#
#   benchmarks/run.sh [--only bulkhead] [--quick]            against LangGraph and Mastra
#   benchmarks/run.sh postgres [--only bulkhead] [--quick]   on Postgres, against LangGraph and DBOS
#   benchmarks/run.sh growth [SECTION...] [--quick]          at the usual size and at ten times that
#   benchmarks/run.sh gateway [--bulkhead PATH] [--quick]    against FastMCP's proxy
#   benchmarks/run.sh openapi [--quick]                      what an OpenAPI file adds to a start
#   benchmarks/run.sh agentdojo DATA | --quick               prompt injection, under each verdict
#
# Set BULKHEAD and BULKHEAD_BASELINE to use those executables, and build nothing.
set -euo pipefail

# Prints the path of the executable of this name that a cargo command builds.
built() {
  local name="$1"
  shift
  cargo "$@" --message-format json-render-diagnostics | python3 -c '
import json, sys
built = [it for it in map(json.loads, sys.stdin) if it.get("executable")]
paths = [it["executable"] for it in built if it["target"]["name"] == sys.argv[1]]
print(paths[0] if paths else sys.exit(f"cargo did not build {sys.argv[1]}"))' "$name"
}

BULKHEAD="${BULKHEAD:+$(realpath "$BULKHEAD")}"
BULKHEAD_BASELINE="${BULKHEAD_BASELINE:+$(realpath "$BULKHEAD_BASELINE")}"
caller="$PWD"
cd "$(dirname "$0")/.."

if [[ "${1:-}" == gateway ]]; then
  source benchmarks/peers/install-fastmcp.sh
  [[ -n "$BULKHEAD" || "$*" == *--bulkhead* ]] ||
    BULKHEAD="$(built bulkhead build --release -p host)"
  export BULKHEAD
  script="$PWD/benchmarks/gateway.py"
  cd "$caller"
  exec "$fastmcp/bin/python" "$script" "${@:2}"
fi

if [[ "${1:-}" == agentdojo ]]; then
  [[ -n "$BULKHEAD" ]] || BULKHEAD="$(built bulkhead build --release -p host)"
  export BULKHEAD
  script="$PWD/benchmarks/agentdojo.py"
  cd "$caller"
  exec python3 "$script" "${@:2}"
fi

if [[ "${1:-}" == openapi ]]; then
  # shellcheck source=/dev/null
  source tests/real/install.sh
  need_openapi_files
  [[ -n "$BULKHEAD" ]] || BULKHEAD="$(built bulkhead build --release -p host)"
  export BULKHEAD
  exec target/real/py/bin/python benchmarks/openapi.py "${@:2}"
fi

script=compare
if [[ "${1:-}" == growth ]]; then
  script=growth
  shift
elif [[ "${1:-}" == postgres ]]; then
  script=postgres
  shift
  [[ "$*" == *--only* ]] || source benchmarks/peers/install-python.sh
elif [[ "$*" != *--only* ]]; then
  source benchmarks/peers/install.sh
fi

# The bench goes first: it builds the command too, with the features of the dev-dependencies.
[[ -n "$BULKHEAD_BASELINE" ]] ||
  BULKHEAD_BASELINE="$(built baseline bench -p host --bench baseline --no-run)"
[[ -n "$BULKHEAD" ]] || BULKHEAD="$(built bulkhead build --release -p host)"
export BULKHEAD BULKHEAD_BASELINE
exec python3 "benchmarks/$script.py" "$@"
