"""Importing and exporting LoRA adapters in the format of Hugging Face's peft. Neither needs peft to be installed."""

from pathlib import Path

from lmkit.checkpoint.format import Checkpoint
from lmkit.interop.base import Converter
from lmkit.interop.peft.folder import ADAPTER_CONFIG
from lmkit.interop.peft.reading import read_adapter
from lmkit.interop.peft.writing import write_adapter
from lmkit.registry import register_converter
from lmkit.training.loaded import LoadedModel


@register_converter("peft")
class PeftConverter(Converter):
    """Reads an adapter's folder as its base model with the adapter merged in, and writes a LoRA run's adapter."""

    @classmethod
    def recognises(cls, source: str) -> bool:
        return Path(source, ADAPTER_CONFIG).is_file() and not Path(source, "config.json").is_file()

    @classmethod
    def read(cls, source: str, data: str | None) -> Checkpoint:
        return read_adapter(Path(source))

    @classmethod
    def write(cls, loaded: LoadedModel, folder: Path) -> None:
        write_adapter(loaded, folder)
