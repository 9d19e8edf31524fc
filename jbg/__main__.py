from jbg.cli import main

main()
