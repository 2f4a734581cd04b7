from remote_tune.cli import main

main()
