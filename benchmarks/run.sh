#!/usr/bin/env bash
# Builds Bulkhead, measures it, and prints Markdown tables. Needs Linux, python3 and GNU time.
#
#   benchmarks/run.sh [compare] [--only bulkhead] [--quick]  against LangGraph and Mastra
#   benchmarks/run.sh serve [--only bulkhead] [--quick]      over HTTP, against LangGraph
#   benchmarks/run.sh growth [SECTION...] [--quick]          at the usual size and at ten times that
#   benchmarks/run.sh gateway [--bulkhead PATH] [--quick]    against FastMCP's proxy
#   benchmarks/run.sh openapi [--quick]                      what an OpenAPI file adds to a start
#   benchmarks/run.sh postgres [--only bulkhead] [--quick]   on Postgres, against LangGraph and DBOS
#   benchmarks/run.sh all [--quick]                          each of the above in turn
#   benchmarks/run.sh agentdojo DATA | --quick               prompt injection, under each verdict
#
# It builds with the profile `release`, as `cargo install` does. PROFILE=lto chooses the packages'.
# Set BULKHEAD and BULKHEAD_BASELINE to use those executables, and build nothing.
set -euo pipefail

fail() {
  echo "error: $1" >&2
  exit 2
}

# built NAME CARGO-ARGUMENT...: prints the path of the executable of that name.
built() {
  cargo "${@:2}" -p host --profile "${PROFILE:-release}" --message-format json-render-diagnostics |
    python3 -c '
import json, sys
built = [it for it in map(json.loads, sys.stdin) if it.get("executable")]
paths = [it["executable"] for it in built if it["target"]["name"] == sys.argv[1]]
print(paths[0] if paths else sys.exit(f"cargo did not build {sys.argv[1]}"))' "$1"
}

# measure SCRIPT ARGUMENT...: installs what the script needs, and runs it where the caller is.
measure() (
  python=python3
  case "$1" in
    compare) [[ "$*" == *--only* ]] || source benchmarks/peers/install.sh ;;
    serve | postgres) [[ "$*" == *--only* ]] || source benchmarks/peers/install-python.sh ;;
    gateway)
      source benchmarks/peers/install-fastmcp.sh
      python="$fastmcp/bin/python"
      ;;
    openapi)
      # shellcheck source=/dev/null
      source tests/real/install.sh
      need_openapi_files
      python="$root/target/real/py/bin/python"
      ;;
  esac
  cd "$caller"
  exec "$python" "$root/benchmarks/$1.py" "${@:2}"
)

BULKHEAD="${BULKHEAD:+$(realpath "$BULKHEAD")}"
BULKHEAD_BASELINE="${BULKHEAD_BASELINE:+$(realpath "$BULKHEAD_BASELINE")}"
export BULKHEAD BULKHEAD_BASELINE
caller="$PWD"
cd "$(dirname "$0")/.."
root="$PWD"

[[ "${1:--}" != -* ]] || set -- compare "$@"
[[ "$1" != all || "$*" == all || "$*" == "all --quick" ]] || fail "all takes only --quick"

case "$1" in
  # The bench goes first: it builds the command too, with the features of the dev-dependencies.
  compare | growth | postgres | all)
    [[ -n "$BULKHEAD_BASELINE" ]] ||
      BULKHEAD_BASELINE="$(built baseline bench --bench baseline --no-run)"
    ;;
  serve | gateway | openapi | agentdojo) ;;
  *) fail "$1 is not a benchmark. The top of $0 lists them" ;;
esac
[[ -n "$BULKHEAD" || "$*" == *--bulkhead* ]] || BULKHEAD="$(built bulkhead build)"

if [[ "$1" == all ]]; then
  for script in compare serve growth gateway openapi postgres; do
    printf '## %s\n\n' "$script"
    measure "$script" "${@:2}"
    echo
  done
else
  measure "$@"
fi
