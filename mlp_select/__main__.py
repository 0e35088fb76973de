from mlp_select.cli import main

main()
