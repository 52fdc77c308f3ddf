from pathlib import Path

import pytest

from support import TINY, refusal, spawn

TASK = """
import lmkit
print("a plugin's own output")

class Blocks(lmkit.BlockDataset):
    def item(self, index, rng):
        return {"src_tokens": self.blocks.get(index), "target": rng.permutation(self.blocks.get(index))}

DEFAULTS = {"arch": "modernbert_small", "criterion": "masked_lm"}

@lmkit.register_task("mine", dataclass=lmkit.TextConfig, defaults=DEFAULTS)
class Mine(lmkit.TextTask):
    def load_dataset(self, split):
        return Blocks(self.load_blocks(split), 1)
"""


def write(files):
    for name, code in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(code)


@pytest.mark.parametrize(
    ("user_dir", "files"),
    [
        ("src", {"src/__init__.py": "from . import task", "src/task.py": TASK}),
        ("my-plugin/", {"my-plugin/task.py": "import helper\n" + TASK, "my-plugin/helper.py": ""}),
        ("one.py", {"one.py": TASK}),
        ("json", {"json/__init__.py": "# fairseq's layout", "json/tasks/mine.py": TASK}),
    ],
)
def test_every_shape_of_plugin_imports_once(user_dir, files, data):
    write({f"plugins/{name}": code for name, code in files.items()})
    result = spawn("inspect", data, f"--task mine --user-dir plugins/{user_dir} --user-dir ./plugins/{user_dir}")
    assert "target: [" in result.out
    assert result.err.count("a plugin's own output") == 1


def test_a_plugin_works_in_workers_and_in_every_command(data):
    write({"my-plugin/task.py": TASK})
    plugin = "--user-dir my-plugin --task mine"
    spawn("preprocess --trainpref", data.with_suffix(".train.txt"), plugin)
    loss = spawn("train", data, plugin, TINY, "--max-update 3 --num-workers 2").rows()[-1]["loss"]
    validate = ("validate", data, "--path checkpoints/checkpoint_last.pt --log-format json --cpu")
    assert spawn(*validate, plugin).rows()[0]["loss"] == loss
    assert "--user-dir" in refusal(*validate)


@pytest.mark.parametrize("code", ["import os\nimport not_installed\n", "x = 1\ndef broken(:\n"])
def test_an_import_error_names_the_plugins_line(code):
    write({"plugin/__init__.py": "from . import part", "plugin/part.py": code})
    assert "part.py, line 2" in spawn("train data --user-dir plugin", status=2).err


def test_two_plugins_with_one_name_are_both_named():
    write({"first.py": TASK, "second.py": TASK})
    error = spawn("train data --user-dir first.py --user-dir second.py", status=2).err
    assert "first.py" in error
    assert "second.py" in error
