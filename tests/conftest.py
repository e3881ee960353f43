pytest_plugins = ["tests.rigs.command", "tests.rigs.pacer"]
