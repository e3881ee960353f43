# Sourced by the scripts that set up a virtual environment of their own.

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

make_environment() {
    local python
    python=$(find_python)
    echo "Setting up $1" >&2
    if ! "$python" -m venv --clear "$1"; then
        echo "Python could not make a virtual environment. On Debian or Ubuntu: apt-get install python3-venv" >&2
        exit 2
    fi
    # The pip that comes with an older Python takes twice as long.
    "$1/bin/python" -m pip install --quiet --no-compile --upgrade pip
}
