from compilefix_cli.main import main

main()
