from ce_gateway.cli import main

main()
