"""A plugin: ReasonBERT's pretraining on tables and text (Deng et al., 2021), and question answering over tables."""

from . import criterion, model, pretraining, reasonbert_config, table_qa, tapas

__all__ = ["criterion", "model", "pretraining", "reasonbert_config", "table_qa", "tapas"]
