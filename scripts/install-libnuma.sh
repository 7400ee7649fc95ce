#!/bin/sh
# vLLM's CPU build links against libnuma, which no wheel carries.
set -eu
PATH="$PATH:/sbin:/usr/sbin"
if ldconfig -p | grep -q 'libnuma\.so\.1'; then
    exit 0
fi
as_root=""
[ "$(id -u)" = 0 ] || as_root=sudo
echo "Installing the system library libnuma, which vLLM's CPU build needs."
if command -v apt-get >/dev/null; then
    $as_root apt-get update -qq && $as_root apt-get install -y -qq libnuma1 && exit 0
elif command -v dnf >/dev/null; then
    $as_root dnf install -y numactl-libs && exit 0
fi
echo "Could not install libnuma. Install it (libnuma1 on Debian, numactl-libs on Fedora), then run make again." >&2
exit 1
