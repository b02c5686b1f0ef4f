from obsray.cli.main import main

main()
