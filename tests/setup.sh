#!/bin/sh
# What the tests need besides Python packages: a Chromium, curl, and WordNet for METEOR.
set -eu

apt_install() {
    command -v apt-get >/dev/null || return 1
    sudo=$([ "$(id -u)" = 0 ] || echo "sudo -n")
    $sudo apt-get update -q &&
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "$@"
}

if ! command -v chromium >/dev/null; then
    apt_install chromium fonts-dejavu-core || true
    command -v chromium >/dev/null || .venv/bin/playwright install chromium
fi

command -v curl >/dev/null || apt_install curl

if [ ! -f /usr/share/wordnet/data.noun ]; then
    apt_install wordnet-base || .venv/bin/python -m nltk.downloader wordnet
fi
