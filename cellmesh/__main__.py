from cellmesh.cli import main

main()
