"""Made-up text with the word statistics of prose, so that no benchmark needs a download."""

from pathlib import Path

import numpy as np

_LETTERS = list("eeeeetttaaaooiinnsshhrrddllcumwfgypbvké")


def write_corpus(path: Path, megabytes: float, types: int = 300_000) -> None:
    """Lines of about 60 words, drawn by Zipf's law. Rarer words are longer."""
    rng = np.random.default_rng(1)
    lengths = 1 + rng.poisson(0.8 + 0.5 * np.log(np.arange(1, types + 1)))
    words = np.array(["".join(rng.choice(_LETTERS, length)) for length in lengths], object)
    cumulative = np.cumsum(1 / np.arange(3, types + 3))
    with path.open("wb") as stream:
        while stream.tell() < megabytes * 1e6:
            drawn = cumulative.searchsorted(rng.random(rng.integers(5, 115)) * cumulative[-1])
            stream.write(" ".join(words[drawn]).encode() + b"\n")
