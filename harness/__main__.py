from moehunt.harness.cli import main

main()
