# To use this in a repository of your own recipes, replace the `.` after `pip install` with anvil-serving's git URL.
name: recipes

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  validate:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install .
      - run: anvil-serving recipe validate --strict --format github recipes
