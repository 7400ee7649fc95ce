#!/bin/sh
# The report's test opens the page in a real browser, and is skipped without one.
set -eu
if command -v chromium >/dev/null || command -v chromium-browser >/dev/null; then
    exit 0
fi
as_root=""
[ "$(id -u)" = 0 ] || as_root=sudo
echo "Installing Chromium, in which a test opens the report."
if command -v apt-get >/dev/null; then
    $as_root apt-get update -qq && $as_root apt-get install -y -qq --no-install-recommends chromium && exit 0
elif command -v dnf >/dev/null; then
    $as_root dnf install -y chromium && exit 0
fi
echo "Could not install Chromium. Install it, so that chromium is on PATH, then run the tests again." >&2
exit 1
