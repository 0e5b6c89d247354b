from vltrain.cli import main

main()
