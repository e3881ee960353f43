# Sourced from the root of the checkout. Makes the tests' virtual environment, $venv, and keeps it up to date.

venv=$PWD/.venv-test

find_python() {
    local name
    for name in "${PYTHON:-python3}" python3.14 python3.13 python3.12 python3.11; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    echo "Python 3.11 or later was not found. Install it, or set PYTHON to its path." >&2
    return 2
}

# The stamp holds the path too, because a virtual environment does not survive a move.
stamp="$venv $(cksum <pyproject.toml)"
if [ "$(cat "$venv/stamp" 2>/dev/null)" != "$stamp" ]; then
    python=$(find_python)
    echo "Setting up $venv" >&2
    if ! "$python" -m venv --clear "$venv"; then
        echo "Python could not make a virtual environment. On Debian or Ubuntu: apt-get install python3-venv" >&2
        exit 2
    fi
    "$venv/bin/python" -m pip install --quiet --editable '.[test,lint]'
    echo "$stamp" >"$venv/stamp"
fi
export PATH=$venv/bin:$PATH
