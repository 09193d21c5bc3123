from dali_pipes.cli import main

main()
