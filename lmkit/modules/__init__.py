"""The one transformer stack and its parts. They compute on packed rows: real tokens only."""

from lmkit.modules.embeddings import Embeddings
from lmkit.modules.heads import VocabularyHead
from lmkit.modules.layout import Layout, keyed_dropout
from lmkit.modules.spec import StackSpec
from lmkit.modules.stack import Stack

__all__ = ["Embeddings", "Layout", "Stack", "StackSpec", "VocabularyHead", "keyed_dropout"]
