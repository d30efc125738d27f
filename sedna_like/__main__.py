from sedna_like.cli import main

main()
