from remote_tune.server.launcher import main

main()
