#!/bin/sh
# Get a Redis server for the tests, unless there is one. The argument is the virtual environment.
# No service is installed. If this fails, the tests that need the server say so.
set -u
venv=$1
PATH="$venv/bin:$PATH"

is_there() {
    command -v valkey-server >/dev/null || command -v redis-server >/dev/null
}

from_debian() {
    [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null || return
    # redis-tools is the same program as redis-server, which is a link to it and a service.
    apt-get update -qq && apt-get install -qq -y redis-tools >/dev/null &&
        ln -sf "$(command -v redis-check-rdb)" "$venv/bin/redis-server"
}

from_conda_forge() {
    conda=$(command -v micromamba || command -v mamba || command -v conda) || return
    "$conda" create -q -y -p "$venv/redis" --override-channels -c conda-forge redis-server &&
        ln -sf "$venv/redis/bin/redis-server" "$venv/bin/redis-server"
}

is_there || from_debian || from_conda_forge ||
    echo "Could not install Redis. Put valkey-server or redis-server on the PATH." >&2
