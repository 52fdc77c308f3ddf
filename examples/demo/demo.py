"""Train a masked language model on the prose that ships with Python, then let it fill in some masks."""

import argparse
import ast
import re
import shlex
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import lmkit

PROMPTS = [
    "Return the number <mask> items in the list.",
    "If the file does not <mask>, an exception is raised.",
    "The first <mask> is the name of the module.",
    "Return True if the object is a class, and <mask> otherwise.",
    "This method can be <mask> to create a new instance.",
]
NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3", "encodings"}


def documents() -> Iterator[str]:
    """Yield the language reference's topics and the standard library's docstrings, without importing its modules."""
    yield from topics.values()
    root = Path(sysconfig.get_path("stdlib"))
    for path in sorted(root.rglob("*.py")):
        if NOT_LIBRARY.isdisjoint(path.relative_to(root).parts):
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(path.read_bytes())
            for node in ast.walk(tree):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    yield ast.get_docstring(node) or ""


def paragraphs() -> list[str]:
    """Return the distinct paragraphs of prose in the documents, without code, tables or headings."""
    found = (" ".join(block.split()) for text in documents() for block in re.split(r"\n\s*\n", text))
    return [text for text in dict.fromkeys(found) if is_prose(text)]


def is_prose(text: str) -> bool:
    """Return whether a paragraph is not too short, and consists almost wholly of letters and spaces."""
    letters = len(re.findall("[A-Za-z ]", text))
    return len(text) > 22 and letters > 0.88 * len(text) and ">>>" not in text and text.isprintable()


def command(folder: Path, line: str) -> None:
    """Print an lmkit command and run it in the folder. If it fails, exit with its status."""
    print(f"\n$ lmkit-{line}", flush=True)
    if status := subprocess.call([sys.executable, "-m", "lmkit", *shlex.split(line)], cwd=folder):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", type=Path, default=Path(".demo"), help="the folder for the data and the checkpoints"
    )
    parser.add_argument("--updates", type=int, default=2000, help="train for this many updates")
    options = parser.parse_args()

    folder, prose = options.folder, paragraphs()
    folder.mkdir(parents=True, exist_ok=True)
    for name, held_out in (("train", False), ("valid", True)):
        # Every 25th run of 20 paragraphs is held out for validation.
        lines = [f"{text}\n" for number, text in enumerate(prose) if (number // 20 % 25 == 0) == held_out]
        path, content = folder / f"{name}.txt", "".join(lines).encode()
        if path.exists() and path.read_bytes() != content:
            sys.exit(f"{path} holds other text. Move it away, or choose another --folder.")
        with lmkit.atomic_write(path) as stream:
            stream.write(content)
    print(f"{len(prose):,} paragraphs of Python's own documentation are in {folder}.")

    files = "--trainpref train.txt --validpref valid.txt --destdir data"
    command(folder, f"preprocess {files} --tokenizer sentencepiece --vocab-size 4000")
    sizes = f"--max-update {options.updates} --tokens-per-sample 64 --batch-size 32"
    command(folder, f"train data --task masked_lm {sizes} --validate-interval 3 --log-interval 500")

    model = lmkit.load(folder / "checkpoints" / "checkpoint_best.pt")
    for prompt in PROMPTS:
        guesses = (f"{guess.token} ({guess.probability:.0%})" for guess in model.fill_mask(prompt, topk=3))
        print(f"\n{prompt}\n    {', '.join(guesses)}")


if __name__ == "__main__":
    main()
