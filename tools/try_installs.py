"""Install the sdist, the wheel and the git URL outside the checkout, and run the main job from each.

python -m tools.try_installs python3.11 python3.12 python3.13
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_JOB = (
    "lmkit-preprocess --trainpref t.txt --validpref t.txt --destdir data --tokenizer sentencepiece --vocab-size 300",
    "lmkit-train data --task masked_lm --max-update 3",
    "lmkit-train data --config examples/roberta/small.yaml --max-update 1 --encoder-layers 1 --save-dir recipe",
    "lmkit-plugin list --user-dir examples/hybrid_table_mlm --user-dir speech_span_qa",
)


def _run(*command: str | Path, folder: Path, status: int = 0) -> str:
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(f"{' '.join(map(str, command))} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def try_python(python: str, scratch: Path) -> None:
    """The wheel is built from the sdist, so it also shows that the sdist is whole."""
    bin_folder = scratch / "venv" / "bin"
    pip = (bin_folder / "python", "-m", "pip", "--quiet")
    _run(python, "-m", "venv", "--system-site-packages", "venv", folder=scratch)  # for a torch that is there already
    _run(*pip, "install", "build", folder=scratch)
    _run("git", "clone", "--quiet", ROOT, "clone", folder=scratch)
    _run(bin_folder / "python", "-m", "build", "--outdir", "dist", "clone", folder=scratch)
    for source in (*sorted(scratch.glob("dist/*")), f"git+{ROOT.as_uri()}"):
        _run(*pip, "uninstall", "--yes", "lmkit", folder=scratch)
        _run(*pip, "install", source, folder=scratch)
        work = Path(tempfile.mkdtemp(dir=scratch))
        (work / "t.txt").write_text((ROOT / "docs/training.md").read_text())
        for program, *words in map(str.split, _JOB):
            listed = _run(bin_folder / program, *words, folder=work)
        hint = _run(bin_folder / "lmkit-plot", "checkpoints", folder=work, status=2)
        if str(scratch / "venv") not in listed or "pip install" not in hint:
            sys.exit(f"The plugins are not the installed ones, or a missing extra goes unnamed:\n{listed}{hint}")
        print(f"{python}: {Path(source).name if isinstance(source, Path) else 'the git URL'} works", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or [sys.executable]:
        with tempfile.TemporaryDirectory() as temporary:
            try_python(name, Path(temporary))
