#!/bin/sh
# lay-out.sh ARCHIVE ROOT: puts the image's files below ROOT.
set -eu
archive="$1" root="$2"
install -d -m 755 "$root/usr/local/bin" "$root/project"
tar --extract --no-same-owner --file "$archive" --directory "$root/usr/local/bin" \
  --strip-components 1 --wildcards '*/bulkhead'
install -m 755 "$(dirname "$0")/entrypoint.sh" "$root/usr/local/bin/bulkhead-entrypoint"
install -d -m 700 "$root/data"
# The Containerfile's USER.
[ "$(id -u)" != 0 ] || chown 10001:10001 "$root/data"
