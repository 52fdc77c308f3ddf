"""The option `--add-tokens`, and reading the tokens that it lists or names a file of."""

import dataclasses
import os
from pathlib import Path

from lmkit.config import option
from lmkit.data.readers.inputs import FilesConfig, named_files
from lmkit.errors import UserError
from lmkit.messages import excerpt, notice, warn


@dataclasses.dataclass
class VocabularyConfig:
    """Extending the tokenizer."""

    add_tokens: list[str] = option(
        [],
        "add these tokens to the tokenizer, or those of a file that has one on each line; "
        "lmkit-train --finetune-from-model then gives the model embeddings for them",
        many=True,
    )


def tokens_to_add(words: list[str], cfg: FilesConfig, scratch: Path) -> list[str]:
    """Return the tokens that the values of `--add-tokens` stand for. A single value may name a file or a pipe."""
    if len(words) != 1:
        if files := [word for word in words if word.endswith(".txt")]:
            raise UserError(f"--add-tokens takes either tokens or one file, and has got {files[0]} among others.")
        return words
    word = words[0]
    is_file = os.path.lexists(word) and not Path(word).is_dir()
    if not is_file and not word.endswith(".txt"):
        if "," in word.strip(","):
            warn(f"--add-tokens takes {excerpt(word)} as one token. To add several, put spaces between them.")
        return words
    tokens = []
    for file in named_files(words, cfg, scratch):
        for number, line in file.lines():
            token = line.strip()
            if "\t" in token or file.is_json:
                raise UserError(f"{file.place(number)} is {excerpt(line)}. Write one token on each line, and no more.")
            if token:
                tokens.append(token)
    if not tokens:
        raise UserError(f"--add-tokens {word} is empty. Write one token on each line.")
    notice(f"Read {len(tokens):,} tokens from the file {word}.")
    return tokens
