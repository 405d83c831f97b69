from snapserve.cli.main import main

main()
