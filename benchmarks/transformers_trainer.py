"""The training workloads on transformers' Trainer, with its default attention and optimizer."""

import json
import sys
from typing import Any

import numpy as np
import tokenizers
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


def causal(length: int, symbols: int) -> tuple[Any, Any]:
    config = transformers.GPT2Config(
        vocab_size=symbols,
        n_positions=length,
        n_embd=256,
        n_layer=4,
        n_head=4,
        bos_token_id=0,
        eos_token_id=2,
        use_cache=False,
    )

    def collate(samples: list[dict[str, list[int]]]) -> Any:
        return transformers.default_data_collator([sample | {"labels": sample["input_ids"]} for sample in samples])

    return transformers.GPT2LMHeadModel(config), collate


def main() -> None:
    updates, batch, length, symbols = map(int, sys.argv[2:])
    model, collator = {"mlm": masked, "clm": causal}[sys.argv[1]](length, symbols)
    blocks = np.fromfile("data/train.bin", np.uint16, updates * batch * length).reshape(-1, length)
    arguments = transformers.TrainingArguments(
        "transformers",
        per_device_train_batch_size=batch,
        max_steps=updates,
        learning_rate=1e-4,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    samples = [{"input_ids": block} for block in blocks.tolist()]
    transformers.Trainer(model, arguments, collator, samples, callbacks=[PrintUpdates()]).train()


if __name__ == "__main__":
    main()
