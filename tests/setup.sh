#!/bin/sh
# What the tests need besides their own Python packages: a Chromium, curl, WordNet for METEOR,
# the evaluation tools that are pointed at the backend, and Triton for its interpreter.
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

# A slow test compiles every LaTeX export.
command -v pdflatex >/dev/null || apt_install texlive-latex-base texlive-latex-recommended || true

command -v curl >/dev/null || apt_install curl

if [ ! -f /usr/share/wordnet/data.noun ]; then
    apt_install wordnet-base || .venv/bin/python -m nltk.downloader wordnet
fi

# These need another fsspec and python-dateutil than the product has, so they live apart.
.venv/bin/python -m venv .venv/clients
.venv/clients/bin/pip install --disable-pip-version-check --quiet --no-compile \
    inspect-ai==0.3.299 'lm-eval[api]==0.4.13' openai==3.77.0 transformers==5.23.0

# The methods are compared with these. They ask for an older transformers and NumPy, but run on ours.
.venv/bin/pip install --disable-pip-version-check --quiet --no-deps \
    steering-vectors==0.12.2 repeng==0.4.0

# torch and transformers act differently once they can import Triton, so it too lives apart.
# This is the release that the pinned torch uses on CUDA.
if [ "$(uname)" = Linux ] && ! .venv/bin/python -c 'import triton' 2>/dev/null; then
    .venv/bin/pip install --disable-pip-version-check --quiet --no-deps --no-compile --upgrade \
        --target .venv/triton triton==3.7.1
fi
