from tq_eval.cli import app

app(prog_name="tq")
