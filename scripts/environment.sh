# Sourced from the root of the checkout. Makes the tests' virtual environment, $venv, and keeps it up to date.

venv=$PWD/.venv-test
# Only what is imported gets compiled, and only once: the tests start the command hundreds of times.
unset PYTHONDONTWRITEBYTECODE

. scripts/python.sh

# The stamp holds the path too, because a virtual environment does not survive a move.
stamp="$venv $(cksum <pyproject.toml)"
if [ "$(cat "$venv/stamp" 2>/dev/null)" != "$stamp" ]; then
    make_environment "$venv"
    "$venv/bin/python" -m pip install --quiet --no-compile --editable '.[test,lint]'
    echo "$stamp" >"$venv/stamp"
fi
export PATH=$venv/bin:$PATH
