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
    """The language reference, and the docstrings of the standard library, which is parsed and not imported."""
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
    """Each paragraph once, without code, tables or headings."""
    found = (" ".join(block.split()) for text in documents() for block in re.split(r"\n\s*\n", text))
    prose = (text for text in found if len(re.findall("[A-Za-z ]", text)) > 0.88 * len(text) > 20)
    return [text for text in dict.fromkeys(prose) if ">>>" not in text and text.isprintable()]


def command(folder: Path, line: str) -> None:
    print(f"\n$ lmkit-{line}", flush=True)
    if status := subprocess.call([sys.executable, "-m", "lmkit", *shlex.split(line)], cwd=folder):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(".demo"))
    parser.add_argument("--updates", type=int, default=2000)
    options = parser.parse_args()

    folder, prose = options.folder, paragraphs()
    folder.mkdir(parents=True, exist_ok=True)
    for name, held_out in (("train", False), ("valid", True)):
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
