from swapper.cli.main import main

main()
