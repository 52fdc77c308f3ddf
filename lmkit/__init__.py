"""lmkit: pretrain and fine-tune language models.

The public names are listed in `__init__.pyi`. Each is imported on first use, so `import lmkit` does not import torch.
"""

import lazy_loader

from lmkit.version import VERSION

__version__ = VERSION
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
