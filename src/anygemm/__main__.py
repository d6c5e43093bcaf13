from anygemm.cli import main

main()
