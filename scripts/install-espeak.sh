#!/bin/sh
# The speech demo makes its recordings with espeak-ng, unless it is given some.
set -eu
if command -v espeak-ng >/dev/null; then
    exit 0
fi
as_root=""
[ "$(id -u)" = 0 ] || as_root=sudo
echo "Installing espeak-ng, which speaks the demo's digits."
if command -v apt-get >/dev/null; then
    $as_root apt-get update -qq && $as_root apt-get install -y -qq --no-install-recommends espeak-ng && exit 0
elif command -v dnf >/dev/null; then
    $as_root dnf install -y espeak-ng && exit 0
fi
echo "Could not install espeak-ng. Install it, or give your own recordings: make demo-speech RECORDINGS=FOLDER" >&2
exit 1
