#!/bin/sh
# Runs a command with its store and cache in the volume. With none, it serves.
set -eu
data="${DATA_DIR:-/data}"
export BULKHEAD_STORE="${BULKHEAD_STORE:-$data/store}"
export BULKHEAD_CACHE_DIR="${BULKHEAD_CACHE_DIR:-$data/cache}"
[ $# -gt 0 ] || set -- serve --host "${LISTEN_HOST:-0.0.0.0}" --port "${PORT:-8420}" --log-format json
# So that SIGTERM reaches the server, which lets its runs end.
exec "$(dirname "$0")/bulkhead" "$@"
