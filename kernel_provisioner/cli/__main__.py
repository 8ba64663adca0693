from . import main

main(prog_name="jupyter sandbox")
