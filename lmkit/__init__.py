"""lmkit: pretrain and fine-tune language models.

These names are the public API. Each is imported on first use, so that `import lmkit` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lmkit.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from lmkit.checkpoint.format import Checkpoint as Checkpoint
    from lmkit.config import option as option
    from lmkit.criterions.base import Criterion as Criterion
    from lmkit.criterions.base import count_targets as count_targets
    from lmkit.criterions.base import token_loss as token_loss
    from lmkit.criterions.span import SpanCriterion as SpanCriterion
    from lmkit.criterions.span import decode_spans as decode_spans
    from lmkit.criterions.span import span_losses as span_losses
    from lmkit.data.binarize import PreprocessConfig as PreprocessConfig
    from lmkit.data.datasets.base import IGNORE as IGNORE
    from lmkit.data.datasets.base import Batch as Batch
    from lmkit.data.datasets.base import Dataset as Dataset
    from lmkit.data.datasets.blocks import TokenBlocks as TokenBlocks
    from lmkit.data.datasets.masking import Masker as Masker
    from lmkit.data.datasets.masking import MaskingConfig as MaskingConfig
    from lmkit.data.datasets.windows import Span as Span
    from lmkit.data.datasets.windows import SpanExample as SpanExample
    from lmkit.data.datasets.windows import SpanWindows as SpanWindows
    from lmkit.data.datasets.windows import best_spans as best_spans
    from lmkit.data.datasets.windows import window_starts as window_starts
    from lmkit.data.dictionary import Dictionary as Dictionary
    from lmkit.data.randomness import keys as keys
    from lmkit.data.readers.corpus import corpus_of as corpus_of
    from lmkit.data.readers.findings import Findings as Findings
    from lmkit.data.readers.findings import checked_text as checked_text
    from lmkit.data.readers.inputs import FilesConfig as FilesConfig
    from lmkit.data.readers.inputs import input_files as input_files
    from lmkit.data.readers.inputs import named_files as named_files
    from lmkit.data.readers.json_records import read_json as read_json
    from lmkit.data.readers.json_records import whole_text as whole_text
    from lmkit.data.readers.table import TableConfig as TableConfig
    from lmkit.data.readers.table import read_grid as read_grid
    from lmkit.data.readers.table import read_table as read_table
    from lmkit.data.readers.text import TextFile as TextFile
    from lmkit.data.storage.folder import DataFolder as DataFolder
    from lmkit.data.storage.folder_writer import FolderWriter as FolderWriter
    from lmkit.data.storage.indexed import IndexedArrays as IndexedArrays
    from lmkit.data.tokenizers import Tokenizer as Tokenizer
    from lmkit.data.tokenizers import TokenizerFactory as TokenizerFactory
    from lmkit.data.tokenizers.huggingface import huggingface_location as huggingface_location
    from lmkit.data.tokenizers.huggingface import quiet_transformers as quiet_transformers
    from lmkit.data.tokenizers.offsets import span_text as span_text
    from lmkit.data.tokenizers.offsets import token_offsets as token_offsets
    from lmkit.data.tokenizers.offsets import token_spans as token_spans
    from lmkit.data.tokenizers.whitespace import WhitespaceTokenizer as WhitespaceTokenizer
    from lmkit.distributed.device import default_device as default_device
    from lmkit.errors import RunError as RunError
    from lmkit.errors import UserError as UserError
    from lmkit.errors import import_extra as import_extra
    from lmkit.files import atomic_write as atomic_write
    from lmkit.files import write_output as write_output
    from lmkit.inference.handle import Handle as Handle
    from lmkit.inference.handle import load as load
    from lmkit.interop.base import Converter as Converter
    from lmkit.interop.base import Link as Link
    from lmkit.interop.base import block_links as block_links
    from lmkit.interop.base import require_options as require_options
    from lmkit.interop.huggingface.encoders import BertFamily as BertFamily
    from lmkit.interop.huggingface.family import Family as Family
    from lmkit.kernels import on_host as on_host
    from lmkit.messages import notice as notice
    from lmkit.messages import warn as warn
    from lmkit.metrics import Mean as Mean
    from lmkit.metrics import Scores as Scores
    from lmkit.models.base import LanguageModel as LanguageModel
    from lmkit.models.base import Model as Model
    from lmkit.models.decoder.config import DecoderConfig as DecoderConfig
    from lmkit.models.decoder.model import Decoder as Decoder
    from lmkit.models.encoder.config import EncoderConfig as EncoderConfig
    from lmkit.models.encoder.model import Encoder as Encoder
    from lmkit.models.encoder.presets import bert_preset as bert_preset
    from lmkit.models.heads import Heads as Heads
    from lmkit.modules import Embeddings as Embeddings
    from lmkit.modules import Layout as Layout
    from lmkit.modules import Stack as Stack
    from lmkit.modules import StackSpec as StackSpec
    from lmkit.modules import VocabularyHead as VocabularyHead
    from lmkit.modules.initialization import initialize_normal as initialize_normal
    from lmkit.optim.lr_schedulers.base import Schedule as Schedule
    from lmkit.ownership import note_input as note_input
    from lmkit.plugins import import_user_dir as import_user_dir
    from lmkit.progress import progress_bar as progress_bar
    from lmkit.registry import register_converter as register_converter
    from lmkit.registry import register_criterion as register_criterion
    from lmkit.registry import register_huggingface_family as register_huggingface_family
    from lmkit.registry import register_lr_scheduler as register_lr_scheduler
    from lmkit.registry import register_model as register_model
    from lmkit.registry import register_model_architecture as register_model_architecture
    from lmkit.registry import register_optimizer as register_optimizer
    from lmkit.registry import register_reporter as register_reporter
    from lmkit.registry import register_task as register_task
    from lmkit.registry import register_tokenizer as register_tokenizer
    from lmkit.tasks.base import Predictor as Predictor
    from lmkit.tasks.base import Split as Split
    from lmkit.tasks.base import Task as Task
    from lmkit.tasks.base import TaskConfig as TaskConfig
    from lmkit.tasks.bert_pretraining import BertPretrainingConfig as BertPretrainingConfig
    from lmkit.tasks.bert_pretraining import BertPretrainingTask as BertPretrainingTask
    from lmkit.tasks.common.corpus import CorpusConfig as CorpusConfig
    from lmkit.tasks.common.corpus import CorpusTask as CorpusTask
    from lmkit.tasks.common.scoring import answer_scores as answer_scores
    from lmkit.tasks.common.supervised import FINE_TUNING_DEFAULTS as FINE_TUNING_DEFAULTS
    from lmkit.tasks.common.supervised import SupervisedConfig as SupervisedConfig
    from lmkit.tasks.common.supervised import SupervisedTask as SupervisedTask
    from lmkit.tasks.common.text import BlockDataset as BlockDataset
    from lmkit.tasks.common.text import TextConfig as TextConfig
    from lmkit.tasks.common.text import TextTask as TextTask
    from lmkit.tasks.language_modeling import LanguageModelingConfig as LanguageModelingConfig
    from lmkit.tasks.language_modeling import LanguageModelingTask as LanguageModelingTask
    from lmkit.tasks.masked_lm import MaskedLMConfig as MaskedLMConfig
    from lmkit.tasks.masked_lm import MaskedLMTask as MaskedLMTask
    from lmkit.tasks.masked_lm import MaskingTask as MaskingTask
    from lmkit.tasks.span_qa.task import SpanQAConfig as SpanQAConfig
    from lmkit.tasks.span_qa.task import SpanQATask as SpanQATask
    from lmkit.training.loaded import LoadedModel as LoadedModel
    from lmkit.training.reporters.base import Reporter as Reporter

_EXPORTS = {
    "config": "option",
    "criterions.base": "Criterion count_targets token_loss",
    "criterions.span": "SpanCriterion decode_spans span_losses",
    "data.binarize": "PreprocessConfig",
    "data.blocks": "TokenBlocks",
    "data.corpus": "corpus_of",
    "data.dataset": "Batch Dataset IGNORE",
    "data.dictionary": "Dictionary",
    "data.findings": "Findings checked_text",
    "data.folder": "DataFolder",
    "data.folder_writer": "FolderWriter",
    "data.indexed": "IndexedArrays",
    "data.inputs": "FilesConfig input_files named_files",
    "data.json_records": "read_json whole_text",
    "data.masking": "Masker MaskingConfig",
    "data.offsets": "span_text token_offsets token_spans",
    "data.randomness": "keys",
    "data.table": "TableConfig read_grid read_table",
    "data.text": "TextFile",
    "data.tokenizers": "Tokenizer TokenizerFactory",
    "data.tokenizers.huggingface": "huggingface_location quiet_transformers",
    "data.tokenizers.whitespace": "WhitespaceTokenizer",
    "data.windows": "Span SpanExample SpanWindows best_spans window_starts",
    "errors": "RunError UserError import_extra",
    "files": "atomic_write write_output",
    "hub.handle": "Handle load",
    "interop.base": "Converter Link block_links require_options",
    "interop.huggingface.encoders": "BertFamily",
    "interop.huggingface.family": "Family",
    "kernels": "on_host",
    "messages": "notice warn",
    "metrics": "Mean Scores",
    "models.base": "LanguageModel Model",
    "models.decoder": "Decoder",
    "models.decoder_config": "DecoderConfig",
    "models.encoder": "Encoder",
    "models.encoder_config": "EncoderConfig",
    "models.encoder_presets": "bert_preset",
    "models.heads": "Heads",
    "modules": "Embeddings Layout Stack StackSpec VocabularyHead",
    "modules.initialization": "initialize_normal",
    "optim.schedule": "Schedule",
    "ownership": "note_input",
    "plugins": "import_user_dir",
    "progress": "progress_bar",
    "registry": "register_converter register_criterion register_huggingface_family register_lr_scheduler "
    "register_model register_model_architecture register_optimizer register_reporter register_task "
    "register_tokenizer",
    "tasks.base": "Predictor Split Task TaskConfig",
    "tasks.bert_pretraining": "BertPretrainingConfig BertPretrainingTask",
    "tasks.corpus": "CorpusConfig CorpusTask",
    "tasks.language_modeling": "LanguageModelingConfig LanguageModelingTask",
    "tasks.masked_lm": "MaskedLMConfig MaskedLMTask MaskingTask",
    "tasks.scoring": "answer_scores",
    "tasks.span_qa": "SpanQAConfig SpanQATask",
    "tasks.supervised": "FINE_TUNING_DEFAULTS SupervisedConfig SupervisedTask",
    "tasks.text": "BlockDataset TextConfig TextTask",
    "training.checkpoint": "Checkpoint",
    "training.device": "default_device",
    "training.loaded": "LoadedModel",
    "training.reporters.base": "Reporter",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:  # a type checker reads the imports above, and must still see a misspelt name
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'lmkit' has no attribute {name!r}")
        return getattr(importlib.import_module(f"lmkit.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
