"""Teaching a causal model to answer, from conversations."""

import itertools
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from lmkit.data.datasets.base import IGNORE, Batch, Dataset, Subset
from lmkit.data.readers.inputs import input_files
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.errors import UserError
from lmkit.generation.options import Search
from lmkit.messages import warn
from lmkit.models.inherited import CHAT_TEMPLATE, STOP_TOKENS
from lmkit.registry import register_task
from lmkit.tasks.base import Predictor, Split
from lmkit.tasks.common.supervised import FINE_TUNING_DEFAULTS, SupervisedConfig, SupervisedTask
from lmkit.tasks.instruction_tuning.dataset import Conversations
from lmkit.tasks.instruction_tuning.reader import preprocess_conversations
from lmkit.tasks.instruction_tuning.records import ChatDataConfig, ConversationFiles, Example
from lmkit.tasks.instruction_tuning.template import ChatTemplate, stored_template
from lmkit.tasks.language_modeling import LanguageModelingConfig, LanguageModelingTask

_DEFAULTS = FINE_TUNING_DEFAULTS | {
    "arch": "llama_small",
    "criterion": "cross_entropy",
    "dataset.batch_size": 8,
    "task.tokens_per_sample": 1024,  # a pretrained model's own length takes its place
}


@register_task("instruction_tuning", dataclass=SupervisedConfig, defaults=_DEFAULTS)
class InstructionTuningTask(SupervisedTask):
    """Train a causal model on conversations. The loss covers only the answers and their end tokens."""

    objective = "causal"
    preprocess_config = ChatDataConfig
    _adds_mask_token = False

    def __init__(self, cfg: SupervisedConfig, tokenizer: Tokenizer, assets: Mapping[str, bytes]) -> None:
        super().__init__(cfg, tokenizer, assets)
        self.search_options = Search()  # how `predict` generates
        self._plain_text = LanguageModelingTask(LanguageModelingConfig(), tokenizer, {})
        template = ChatTemplate.of(tokenizer, assets)
        self.assets[CHAT_TEMPLATE] = template.source.encode()
        self.assets[STOP_TOKENS] = json.dumps(template.stop_tokens(assets)).encode()

    @property
    def template(self) -> ChatTemplate:
        """The chat template. It is compiled on each use, so that the task can be pickled."""
        return ChatTemplate.of(self.tokenizer, self.assets)

    @classmethod
    def preprocess(cls, cfg: ChatDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
        preprocess_conversations(cfg, make_tokenizer, out)

    @classmethod
    def setup(cls, cfg: Any) -> Self:
        for folder in cls.open_folders(cfg):
            if not any(name.endswith(".answers") for name in folder.splits()):
                raise UserError(
                    f"{folder.path} holds no conversations. Make it with lmkit-preprocess --task instruction_tuning, "
                    "or name its own task, as in --task language_modeling."
                )
        return super().setup(cfg)

    def adopt(self, assets: Mapping[str, bytes], source: str, exactly: bool) -> None:
        """Keep the model's stop tokens, and warn if it knows another template than that of the data."""
        template, own = self.template, stored_template(assets, assets)
        self.assets[STOP_TOKENS] = json.dumps(template.stop_tokens(assets)).encode()
        if own and own.strip() != template.source.strip():
            warn(
                f"{source} has another chat template than {self.cfg.data}, whose template is used. To keep the "
                f"model's, preprocess with --tokenizer {source} and without --chat-template."
            )

    def load_dataset(self, split: Split) -> Dataset:
        folder, limit = self.folder(split), self.cfg.tokens_per_sample
        names = folder.parts(split.name) if split.combine else [split.name]
        parts = [(folder.open(name, len(self.dictionary)), folder.open(f"{name}.answers")) for name in names]
        dataset = Conversations(parts, limit, self.dictionary.pad)
        whole, kept = dataset.answer_tokens, dataset.kept_tokens
        if not kept.any():
            raise UserError(f"No answer of {split.name} starts within --tokens-per-sample {limit}. Raise it.")
        if (kept < whole).any():
            warn(
                f"{split.name}: {(kept < whole).sum():,} of {len(dataset):,} conversations are longer than "
                f"--tokens-per-sample {limit}. {((kept > 0) & (kept < whole)).sum():,} are cut, and "
                f"{(kept == 0).sum():,} are left out because no answer starts in time. That loses "
                f"{(whole - kept).sum():,} of {whole.sum():,} answer tokens; a cut answer gets no end token."
            )
        usable = np.flatnonzero(kept)
        chosen = usable[self.chosen_examples(len(usable), split)]
        return dataset if len(chosen) == len(dataset) else Subset(dataset, chosen)

    @property
    def special_tokens_around(self) -> tuple[list[int], list[int]]:
        """The ids before and after a plain prompt, which are those of `language_modeling`."""
        return self._plain_text.special_tokens_around

    def encode(self, text: str) -> list[int]:
        """Return the ids of a plain prompt, without the chat template."""
        return self._plain_text.encode(text)

    def predict(self, predictor: Predictor) -> Iterator[dict[str, Any]]:
        """Answer each record. If it ends with an answer of its own, the model does not see that `reference`."""
        if predictor.options.chat_template:
            raise UserError("--chat-template is for lmkit-preprocess. A model answers with its own template.")
        defaults = vars(Search())
        options = {name: value for name, value in vars(self.search_options).items() if value != defaults[name]}
        chat = predictor.handle._chat(options)
        with tempfile.TemporaryDirectory() as scratch:
            files = input_files(predictor.options, Path(scratch))["test"]
            records = ConversationFiles(files, predictor.options, needs_answers=False)
            to_ask, to_pair = itertools.tee(_questions(records, chat))
            answers = chat.answers(ids for _, ids in to_ask)
            for (example, _), texts in zip(to_pair, answers, strict=True):
                row: dict[str, Any] = {"id": example.id, "answer": texts[0]}
                if len(texts) > 1:
                    row["answers"] = texts
                if example.messages[-1]["role"] == "assistant":
                    row["reference"] = example.messages[-1]["content"]
                yield row
            records.report("The input")

    def describe(self, batch: Batch, row: int) -> str:
        """Return a sample's tokens, with the trained ones between ⟦ and ⟧."""
        length = int(batch["net_input"]["src_lengths"][row])
        targets = np.asarray(batch["target"][row])[:length].tolist()
        ids = [*np.asarray(batch["net_input"]["src_tokens"][row])[:length].tolist(), targets[-1]]
        pairs = zip(ids, [IGNORE, *targets], strict=True)
        parts = []
        for is_trained, run in itertools.groupby(pairs, lambda pair: pair[1] != IGNORE):
            words = " ".join(self.dictionary[index] for index, _ in run)
            parts.append(f"⟦{words}⟧" if is_trained else words)
        return " ".join(parts)


def _questions(records: ConversationFiles, chat: Any) -> Iterator[tuple[Example, list[int]]]:
    """Yield each record with the ids of its prompt, which lacks a final answer. `chat` is the model's `Chat`."""
    for example in records:
        has_reference = example.messages[-1]["role"] == "assistant"
        try:
            ids = chat.prompt_ids(example.messages[:-1] if has_reference else example.messages, example.where)
        except UserError as error:
            records.refuse(str(error))
            continue
        yield example, ids
