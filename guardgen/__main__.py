from guardgen.cli.main import main

main()
