from featboost.cli import main

main(prog_name="featboost")
