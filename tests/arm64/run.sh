#!/bin/sh
# What `make test-arm64` runs in the emulated machine. The arguments are pytest's.
uname -a
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
exec pytest -p pytest_timeout -p anyio.pytest_plugin -p no:cacheprovider --timeout 900 -m "not slow" "$@"
