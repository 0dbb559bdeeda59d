# Sourced by the scripts beside it: a scratch folder that any user can reach, and settings for pip.
work=$(mktemp -d /tmp/jaxformer-ci.XXXXXX)
trap 'rm -rf "$work"' EXIT

# Most installed modules are never imported, so bytecode is made on first use.
export PIP_COMPILE=0
unset PYTHONDONTWRITEBYTECODE
