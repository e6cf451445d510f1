from vlmexp.cli import main

main()
