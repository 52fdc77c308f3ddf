"""`distributed_world_size=2` from Python."""

from pathlib import Path

from support.api import run_script

_CRITERION = """
@lmkit.register_criterion("mine")
class Mine(lmkit.Criterion):
    def forward(self, model, batch):
        loss = lmkit.Mean(lmkit.token_loss(model, batch), lmkit.count_targets(batch["target"]))
        return lmkit.Scores({"loss": loss})
"""


def test_two_ranks_give_the_results_of_one(data):
    Path("my_criterion.py").write_text("import lmkit\n" + _CRITERION)
    Path("lines.txt").write_text("the <mask> eats\nthe bee <mask>\nthe <mask>\n")
    code = """
import contextlib, io, logging, math, my_criterion
print("the script runs")
options = TINY | {"criterion": "mine", "max_update": 3}
one = lmkit.train(data, **options, update_freq=2, save_dir="one")
with contextlib.redirect_stdout(io.StringIO()) as out:
    two = lmkit.train(data, **options, distributed_world_size=2, save_dir="two")
assert "valid | update 3" in out.getvalue()
assert math.isclose(one.metrics[-1]["loss"], two.metrics[-1]["loss"], rel_tol=1e-4)
logging.getLogger("lmkit").setLevel(logging.WARNING)
model = {"path": two.best_checkpoint, "cpu": True}
row = lmkit.validate(data, **model, distributed_world_size=2)
assert math.isclose(row["loss"], two.metrics[-1]["loss"], rel_tol=1e-4)
predictions = lmkit.predict("lines.txt", **model, distributed_world_size=2, output="out.jsonl")
assert list(predictions) == lmkit.predict("lines.txt", **model)
"""
    done = run_script(code, data)
    assert done.stdout.count("the script runs") == 1
    assert "on 2 ranks" in done.stderr
    assert "Wrote 3 predictions" not in done.stderr  # the ranks have the caller's logging level


def test_errors_come_back_as_exceptions(data):
    code = """
def message(function, **options):
    try:
        function(data, **options, distributed_world_size=2)
    except lmkit.UserError as error:
        return str(error)

assert message(lmkit.train, **TINY, max_updat=1) == "lmkit.train: max_updat is not an option. Did you mean max_update?"
assert 'user_dir="my_plugin.py"' in message(lmkit.train, **TINY, criterion="mine")
run = lmkit.train(data, **TINY, criterion="mine", max_update=1)
assert 'user_dir="my_plugin.py"' in message(lmkit.validate, path=run.last_checkpoint, cpu=True)
"""
    assert "error" not in run_script(_CRITERION + code, data).stderr


def test_ctrl_c_makes_the_ranks_save(data):
    code = """
import os, pathlib, signal, threading, time

def interrupt():
    log = pathlib.Path("checkpoints/metrics.jsonl")
    while not (log.exists() and log.read_text()):
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=interrupt, daemon=True).start()
try:
    lmkit.train(data, **TINY, max_update=10**6, log_interval=1, save_interval=10**6, disable_validation=True,
                distributed_world_size=2)
except KeyboardInterrupt:
    print("interrupted", os.path.exists("checkpoints/checkpoint_last.pt"))
"""
    assert "interrupted True" in run_script(code, data).stdout
