#!/usr/bin/env bash
# Runs the tests against real servers, clients and a browser, and installs those under target/real.
# Needs python3 and npm. Arguments go to pytest, with paths relative to the top of the checkout.
#
#   tests/real/run.sh                          everything
#   tests/real/run.sh -m "not slow"            what CI runs
#   BULKHEAD=path/to/bulkhead tests/real/run.sh   test that binary, and build none
set -euo pipefail
if [[ -n "${BULKHEAD:-}" ]]; then
  [[ -f "$BULKHEAD" && -x "$BULKHEAD" ]] || {
    echo "BULKHEAD must be the path of the binary, and is $BULKHEAD" >&2
    exit 2
  }
  [[ "$BULKHEAD" == /* ]] || BULKHEAD="$PWD/$BULKHEAD"
fi
cd "$(dirname "$0")/../.."
source tests/real/install.sh

servers=(@modelcontextprotocol/server-{filesystem,everything}@2026.8.31)
install_servers() {
  install_npm "$1" "${servers[@]}"
  # No setting keeps its listener on loopback.
  sed -i.orig 's/listen(PORT, ()/listen(PORT, "127.0.0.1", ()/' \
    "$1/node_modules/@modelcontextprotocol/server-everything/dist/transports/streamableHttp.js"
}

# Its SDK is from before the newer handshake, so it can't share the tests' own environment.
old_sdk=(mcp-server-time==0.6.2 mcp==1.6.0 pydantic==2.11.10)
install_old_sdk() { install_venv "$1" "${old_sdk[@]}"; }

aimock=@copilotkit/aimock@1.44.0
install_aimock() { install_npm "$1" "$aimock"; }

axe="axe-core@4.14.1"
install_axe() { install_npm "$1" "$axe"; }

uv=uv==0.13.15
install_uv() { install_venv "$1" "$uv"; }

phoenix=(arize-phoenix==20.26.1 'opentelemetry-sdk<1.46')
install_phoenix() {
  install_venv "$1" "${phoenix[@]}"
  # No setting keeps its gRPC listener on loopback.
  sed -i.orig 's/\[::\]:/127.0.0.1:/' "$1"/lib/python*/site-packages/phoenix/server/grpc_server.py
}

# Debian's packages of these start services, so they are unpacked and not installed.
unpack() {
  apt-get update -qq
  (cd "$1" && apt-get download -qq "$2" && dpkg-deb --extract "$2"_*.deb .)
}
install_promtool() {
  # It has a package of its own from Debian 13.
  unpack "$1" promtool 2>/dev/null || unpack "$1" prometheus
}
install_docker-registry() { unpack "$1" docker-registry; }
install_pgbouncer() {
  unpack "$1" pgbouncer
  DEBIAN_FRONTEND=noninteractive apt-get satisfy -y -qq --no-install-recommends \
    "$(dpkg-deb --field "$1"/pgbouncer_*.deb Depends)" >/dev/null
}

# need_unpacked PROGRAM PACKAGE: as `need`, by way of install_PROGRAM.
need_unpacked() {
  PATH="$PATH:$work/$1/usr/bin:$work/$1/usr/sbin"
  if ! command -v "$1" >/dev/null && [[ "$EUID" == 0 ]] && command -v apt-get >/dev/null; then
    once "$1" debian "install_$1"
  fi
  need "$@"
}

need_postgres() {
  [[ -n "${POSTGRES_BIN:-}" ]] && return
  compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null && return
  command -v initdb >/dev/null && return
  # Without this, the package makes a cluster and starts it.
  local settings=/etc/postgresql-common/createcluster.d/bulkhead-tests.conf
  if [[ "$EUID" == 0 ]] && command -v apt-get >/dev/null; then
    install -D --mode 644 <(echo "create_main_cluster = off") "$settings"
  fi
  need initdb postgresql
  rm -f "$settings"
}

once npm "${servers[*]}" install_servers
once old-sdk "${old_sdk[*]}" install_old_sdk
once aimock "$aimock" install_aimock
once axe "$axe" install_axe
once uv "$uv" install_uv
build_ts_client
build_chat_page
need chromium
need ps procps
need shellcheck
need openssl
need bwrap bubblewrap
need_postgres
need_unpacked docker-registry docker-registry
need_unpacked pgbouncer pgbouncer
need_unpacked promtool prometheus

pytest=("$work/py/bin/pytest" --rootdir . -o testpaths=tests/real -o "cache_dir=$work/pytest")
# No test uses these plugins, and one leaves a folder in the checkout.
pytest+=(-p no:hypothesispytest -p no:schemathesis)
# Phoenix is large, so it waits until a test needs it. The real run reports any error of this one.
selected="$("${pytest[@]}" "$@" --collect-only --verbosity=-1 2>/dev/null || true)"
if [[ "$selected" == *test_phoenix.py::* ]]; then
  once phoenix "${phoenix[*]}" install_phoenix
fi
[[ "$selected" != *test_openapi_files.py::* ]] || need_openapi_files

if [[ -z "${BULKHEAD:-}" ]]; then
  cargo build --package e2e
  BULKHEAD="${CARGO_TARGET_DIR:-target}/debug/bulkhead-e2e"
fi
export BULKHEAD
exec "${pytest[@]}" "$@"
