from anvil_serving.cli.main import main

main()
