"""Importing and exporting Hugging Face models.

transformers reads and writes the files, and a `Family` maps each model type's config and weight names.
"""

from pathlib import Path

from lmkit.checkpoint.format import Checkpoint
from lmkit.data.tokenizers.huggingface import HUB_PREFIX
from lmkit.interop.base import Converter
from lmkit.interop.huggingface.reading import read_model
from lmkit.interop.huggingface.writing import write_model
from lmkit.registry import register_converter
from lmkit.training.loaded import LoadedModel


@register_converter("huggingface")
class HuggingFaceConverter(Converter):
    """Reads a Hugging Face folder or a hub model, `hf:NAME`, and writes a Hugging Face folder."""

    @classmethod
    def recognises(cls, source: str) -> bool:
        return source.startswith(HUB_PREFIX) or Path(source, "config.json").is_file()

    @classmethod
    def read(cls, source: str, data: str | None) -> Checkpoint:
        return read_model(source)

    @classmethod
    def write(cls, loaded: LoadedModel, folder: Path) -> None:
        write_model(loaded, folder)
