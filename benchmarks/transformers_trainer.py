"""The training workloads on transformers' Trainer, with its default attention and optimizer."""

import json
import sys
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers


class PrintUpdates(transformers.TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        print(json.dumps({"num_updates": state.global_step}), flush=True)


def masked(length: int, symbols: int) -> tuple[Any, Any]:
    config = transformers.RobertaConfig(
        vocab_size=symbols + 1,
        hidden_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=1024,
        max_position_embeddings=length + 2,
    )
    names = {1: "<pad>", symbols: "<mask>"}
    words = tokenizers.models.WordLevel({names.get(index, str(index)): index for index in range(symbols + 1)})
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="<pad>", mask_token="<mask>"
    )
    return transformers.RobertaForMaskedLM(config), transformers.DataCollatorForLanguageModeling(tokenizer)


def causal(length: int, symbols: int, dropout: float = 0.1) -> tuple[Any, Any]:
    config = transformers.GPT2Config(
        vocab_size=symbols,
        n_positions=length,
        n_embd=256,
        n_layer=4,
        n_head=4,
        bos_token_id=0,
        eos_token_id=2,
        use_cache=False,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout),
    )

    def collate(samples: list[dict[str, list[int]]]) -> Any:
        return transformers.default_data_collator([sample | {"labels": sample["input_ids"]} for sample in samples])

    return transformers.GPT2LMHeadModel(config), collate


def bert(updates: int, batch: int, *lengths: int) -> None:
    """With a batch of all the samples, each is padded to the longest. With less, they go together by length."""
    rng = np.random.default_rng(0)

    def collate(samples: list[dict[str, int]]) -> dict[str, Any]:
        sizes = np.array([sample["length"] for sample in samples])[:, None]
        ids, places = rng.integers(5, 30_000, (len(sizes), sizes.max())), np.arange(sizes.max())
        arrays = {
            "input_ids": ids * (places < sizes),
            "attention_mask": places < sizes,
            "token_type_ids": places > sizes // 2,
            "labels": np.where((rng.random(ids.shape) < 0.15) & (places < sizes), ids, -100),
            "next_sentence_label": rng.integers(2, size=len(sizes)),
        }
        return {name: torch.from_numpy(array).long() for name, array in arrays.items()}

    model = transformers.BertForPreTraining(transformers.BertConfig())
    how = {"gradient_accumulation_steps": len(lengths) // batch, "train_sampling_strategy": "sequential"}
    train(
        model, collate, [{"length": length} for length in lengths], updates, batch, remove_unused_columns=False, **how
    )


def long(updates: int, length: int, symbols: int, question: int, window: int) -> None:
    config = transformers.LongformerConfig(
        vocab_size=symbols + 1,
        hidden_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=1024,
        max_position_embeddings=length + 2,
        attention_window=window,
    )
    ids = np.random.default_rng(0).integers(4, symbols, length)
    ids[0], ids[[question, question + 1, -1]] = 0, config.sep_token_id
    sample = {"input_ids": ids.tolist(), "start_positions": question + 2, "end_positions": question + 2}
    train(transformers.LongformerForQuestionAnswering(config), None, [sample] * updates, updates, 1)


def train(model: Any, collator: Any, samples: list[Any], updates: int, batch: int, **how: Any) -> None:
    arguments = transformers.TrainingArguments(
        "transformers",
        per_device_train_batch_size=batch,
        max_steps=updates,
        learning_rate=1e-4,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **how,
    )
    transformers.Trainer(model, arguments, collator, samples, callbacks=[PrintUpdates()]).train()


def main(workload: str, *numbers: int) -> None:
    if workload in ("bert", "long"):
        {"bert": bert, "long": long}[workload](*numbers)
        return
    updates, batch, length, symbols = numbers
    blocks = np.fromfile(f"data-{symbols}/train.bin", np.uint16, updates * batch * length).reshape(-1, length)
    compiled = workload == "compiled"
    model, collator = (
        masked(length, symbols) if workload == "mlm" else causal(length, symbols, 0.0 if compiled else 0.1)
    )
    train(model, collator, [{"input_ids": block} for block in blocks.tolist()], updates, batch, torch_compile=compiled)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
