"""One toolkit's side of the decoding benchmarks, as a process of its own. It prints the speed and the outputs as JSON.

lmkit       greedy|beam MODEL TEXTS
CTranslate2 greedy|beam MODEL TEXTS CONVERTED WORKERS
"""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any

PROMPT_TOKENS = 6  # prompts are cut to one length, since CTranslate2 reads the rest of a longer one token by token
GREEDY_TOKENS, BEAM, MOST_BEAM_TOKENS = 48, 4, 200

Search = Callable[[int], list[Any]]  # takes the most new tokens; returns ids for greedy search, and texts for a beam


def with_lmkit(search: str, model: str, texts: list[str]) -> Search:
    import lmkit

    handle = lmkit.load(f"hf:{model}")

    def greedy(tokens: int) -> list[Any]:
        prompts = [handle.encode(text)[:PROMPT_TOKENS] for text in texts]
        made = handle.generate(prompts, max_new_tokens=tokens, ignore_eos=True)
        return [ids[-tokens:].tolist() for ids in made]

    def beam(tokens: int) -> list[Any]:
        return list(handle.translate(texts, beam=BEAM, max_new_tokens=tokens))

    return greedy if search == "greedy" else beam


def with_ctranslate2(search: str, model: str, texts: list[str], converted: str, workers: str) -> Search:
    sys.modules["torch"] = sys.modules["transformers"] = None  # type: ignore[assignment]  # only its converters use them
    import ctranslate2
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_pretrained(model)
    kind = ctranslate2.Generator if search == "greedy" else ctranslate2.Translator
    threads = max((os.cpu_count() or 1) // int(workers), 1)
    engine = kind(converted, compute_type="float32", inter_threads=int(workers), intra_threads=threads)
    batch = math.ceil(len(texts) / int(workers))

    def greedy(tokens: int) -> list[Any]:
        prompts = [each.tokens[:PROMPT_TOKENS] for each in tokenizer.encode_batch(texts)]
        options = {"max_batch_size": batch, "max_length": tokens, "end_token": [], "include_prompt_in_result": False}
        results = engine.generate_batch(prompts, **options)
        return [result.sequences_ids[0] for result in results]

    def beam(tokens: int) -> list[Any]:
        sources = [each.tokens for each in tokenizer.encode_batch(texts)]
        results = engine.translate_batch(sources, max_batch_size=batch, beam_size=BEAM, max_decoding_length=tokens)
        return [tokenizer.decode([tokenizer.token_to_id(piece) for piece in each.hypotheses[0]]) for each in results]

    return greedy if search == "greedy" else beam


def main(toolkit: str, search: str, model: str, texts: str, *options: str) -> None:
    run = (with_lmkit if toolkit == "lmkit" else with_ctranslate2)(search, model, json.loads(texts), *options)
    run(8)  # warms up
    start = time.perf_counter()
    outputs = run(GREEDY_TOKENS if search == "greedy" else MOST_BEAM_TOKENS)
    count = len(outputs) * (GREEDY_TOKENS if search == "greedy" else 1)
    print(json.dumps({"speed": count / (time.perf_counter() - start), "outputs": outputs}))


if __name__ == "__main__":
    main(*sys.argv[1:])
