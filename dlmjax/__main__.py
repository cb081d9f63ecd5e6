from dlmjax.cli.main import main

main()
