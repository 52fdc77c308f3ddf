"""Small measurements that need a process of their own. Each prints one JSON row."""

import json
import resource
import statistics
import sys
import time
from pathlib import Path


def matmul() -> dict[str, float]:
    """GFLOP/s of torch's product and of the one that lmkit takes here."""
    import torch

    from lmkit.kernels.matmul import product

    a, b, out = torch.randn(3, 2048, 2048)
    times: dict[str, list[float]] = {"torch": [], "lmkit": []}
    for _ in range(9):
        for name, multiply in (("torch", torch.mm), ("lmkit", product)):
            start = time.perf_counter()
            multiply(a, b, out=out)
            times[name].append(time.perf_counter() - start)
    return {name: 2e-9 * 2048**3 / statistics.median(found) for name, found in times.items()}


def loss_memory(targets: str) -> dict[str, float]:
    """What the loss adds to the peak, for 32,000 symbols."""
    import torch

    from lmkit.kernels import vocabulary_loss

    hidden, weight = (torch.randn(rows, 16, requires_grad=True) for rows in (int(targets), 32_000))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    vocabulary_loss(hidden, weight, None, torch.zeros(len(hidden), dtype=torch.long)).backward()
    return {"mb": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3}


def batches(data: str) -> dict[str, float]:
    """Millions of masked tokens a second, in batches of 32 x 512, from the epoch's plan to the arrays."""
    import lmkit
    from lmkit.data.datasets.base import make_batch
    from lmkit.data.loading.batching import Limits, Position, epoch_batches

    task = lmkit.MaskedLMTask.setup(lmkit.MaskedLMConfig(data=data, tokens_per_sample=512))
    dataset, start, tokens = task.load_dataset(lmkit.Split("train", training=True)), time.perf_counter(), 0
    for epoch in range(1, 21):
        plan = epoch_batches(dataset, Limits(max_sentences=32), Position(1, epoch))
        tokens += sum(make_batch(dataset, indices, 1, epoch)["ntokens"] for indices, _ in plan)
    return {"speed": tokens / (time.perf_counter() - start) / 1e6}


def encode(model: str, text: str, threads: str) -> dict[str, float]:
    """A tokenizer's own batch encoding of a file into lists of ids, with nothing written."""
    lines = Path(text).read_text(encoding="utf-8").splitlines()
    parts = [lines[start : start + 4096] for start in range(0, len(lines), 4096)]
    if model.endswith(".model"):
        import sentencepiece

        processor = sentencepiece.SentencePieceProcessor(model)
        return {"tokens": sum(len(ids) for part in parts for ids in processor.encode(part, num_threads=int(threads)))}
    import transformers

    backend = transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer
    return {
        "tokens": sum(len(e.ids) for part in parts for e in backend.encode_batch_fast(part, add_special_tokens=False))
    }


def command(*arguments: str | int) -> list[str]:
    return [sys.executable, __file__, *map(str, arguments)]


if __name__ == "__main__":
    print(
        json.dumps({each.__name__: each for each in (matmul, loss_memory, batches, encode)}[sys.argv[1]](*sys.argv[2:]))
    )
