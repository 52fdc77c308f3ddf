"""BERT pretraining: whole updates beside transformers, and the making of samples beside Megatron."""

import types
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import lmkit
from benchmarks.measure import LMKIT, median_seconds
from benchmarks.peers import install_megatron, megatron_module
from benchmarks.results import Result
from benchmarks.training import QUIET, race, results, transformers
from lmkit.data.datasets._sentences import index_runs
from lmkit.data.storage.indexed_writer import IndexedWriter

LENGTHS, UPDATES, SYMBOLS = (512, 420, 260, 120), 4, 30_522
SENTENCES = 10_000_000


def write_megatron_corpus(
    folder: Path, name: str, sizes: np.ndarray, document_ends: np.ndarray, symbols: int = SYMBOLS
) -> list[str]:
    """A Megatron corpus of random ids, and a vocab.txt in which a fifth of the tokens continue a word."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"{'##' * (n % 5 == 0)}w{n}" for n in range(5, symbols))]
    (folder / "vocab.txt").write_text("\n".join(tokens))
    with IndexedWriter(folder / name, np.uint16, "megatron") as writer:
        writer.add(np.random.default_rng(0).integers(5, symbols, sizes.sum()), sizes)
        writer.end_documents(document_ends)
    return tokens


def pairs_flags(folder: Path, lengths: Sequence[int]) -> str:
    """For BERT-base on one batch of samples of these lengths."""
    sizes = np.array([(length // 2, length - 3 - length // 2) for length in lengths]).reshape(-1)
    write_megatron_corpus(folder, "pairs", sizes, np.arange(2, len(sizes) + 1, 2))  # each document is one sample
    task = "--task bert_pretraining --arch bert_base --short-seq-prob 0"
    return f"pairs --tokenizer vocab.txt --split 1,0,0 {task} --batch-size {len(lengths)}"


def bert(folder: Path, rounds: int) -> Iterator[Result]:
    flags = f"{pairs_flags(folder, LENGTHS)} --max-update {UPDATES} {QUIET}"
    commands = {
        "lmkit": [*LMKIT, "train", *flags.split()],
        "transformers": transformers("bert", UPDATES, 4, *LENGTHS),
        "transformers, less padded": transformers("bert", UPDATES, 2, *LENGTHS),
    }
    runs = race(commands, folder, rounds)
    yield from results("bert", runs, sum(LENGTHS), ["transformers", "transformers, less padded"])


def samples(folder: Path, rounds: int) -> None:
    install_megatron()
    rng = np.random.default_rng(0)
    sizes = rng.integers(5, 50, SENTENCES).astype(np.int32)
    edges = np.unique(np.concatenate([[0, SENTENCES], rng.integers(SENTENCES, size=SENTENCES // 30)]))
    helpers = megatron_module("helpers_cpp")

    def their_index(edges: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return helpers.build_mapping(edges, sizes, 1, 2**62, 509, 0.1, 1, False, 2)

    print("\n| samples | lmkit | Megatron | lmkit's speed-up |\n|---|---|---|---|")
    ours, theirs = median_seconds(
        lambda: index_runs(sizes, np.stack([edges[:-1], edges[1:]], axis=1), 0, 509, 0.1, 2, 1),
        lambda: their_index(edges, sizes),
        rounds,
    )
    print(f"| Indexing {SENTENCES:,} sentences | {ours:.3f} s | {theirs:.3f} s | {theirs / ours:.1f}x |")

    edges = edges[:2000]
    tokens = write_megatron_corpus(folder, "many", sizes[: edges[-1]], edges[1:])
    options = {"split": [1.0], "tokenizer": str(folder / "vocab.txt"), "mask_whole_words": True, "mask_max_ngram": 3}
    cfg = lmkit.BertPretrainingConfig(data=str(folder / "many"), tokens_per_sample=512, **options)
    dataset = lmkit.BertPretrainingTask.setup(cfg).load_dataset(lmkit.Split("train", training=True))
    # Its constructor wants a process group and a cache folder, so the parts that it would set are set here.
    peer = object.__new__(megatron_module("bert_dataset").BERTMaskedWordPieceDataset)
    peer.dataset = megatron_module("indexed_dataset").IndexedDataset(str(folder / "many"))
    peer.sample_index, peer.token_lookup, peer._pad_token_id = their_index(edges, sizes), list(range(SYMBOLS)), 0
    peer.config = types.SimpleNamespace(
        tokenizer=types.SimpleNamespace(cls=2, sep=3, mask=4, inv_vocab=dict(enumerate(tokens))),
        **{"random_seed": 1, "sequence_length": 512, "classification_head": True, "masking_probability": 0.15},
        **{"masking_max_ngram": 3, "masking_do_full_word": True, "masking_do_permutation": False},
        **{"masking_use_longer_ngrams": False, "masking_use_geometric_distribution": False},
    )
    count = 1024
    ours, theirs = median_seconds(
        lambda: [dataset.batch(indices, 1, 1) for indices in np.arange(count).reshape(-1, 32)],
        lambda: [peer[index] for index in range(count)],
        rounds,
    )
    print(f"| Making samples | {count / ours:,.0f} a second | {count / theirs:,.0f} a second | {theirs / ours:.1f}x |")
