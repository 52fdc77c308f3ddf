"""The code of docs/python.md runs from top to bottom, with a smaller vocabulary and fewer updates."""

import re
from pathlib import Path

from support import ROOT, prose
from support.api import run_script


def test_the_examples_run():
    for name, lines in (("train.txt", 200), ("valid.txt", 20), ("lines.txt", 2)):
        Path(name).write_text(prose(lines, seed=lines))
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL))
    code = re.sub(r"(max_update=\d)0+", r"\1", code).replace("vocab_size=1000", "vocab_size=100")
    code = code.replace("distributed_world_size=2", "distributed_world_size=1")  # test_ranks.py starts ranks
    done = run_script(code, "data")
    assert len(set(re.findall(r"^lr [\d.]+: ([\d.]+) bits, with", done.stdout, re.MULTILINE))) == 2
    assert "Resuming from run/checkpoint_last.pt, after update 2." in done.stderr
    assert Path("exported/model.safetensors").exists() and Path("scaled/checkpoint_best.pt").exists()
