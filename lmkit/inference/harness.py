"""`lmkit.harness_model`, which needs lm-evaluation-harness only when it is called."""

import os
from typing import Any

from lmkit.errors import import_extra
from lmkit.inference.handle import Handle


def harness_model(
    model: str | os.PathLike[str] | Handle, batch_size: int | None = None, max_length: int | None = None, **options: Any
) -> Any:
    """Return a model for lm-evaluation-harness, as in `lm_eval.simple_evaluate(lmkit.harness_model(MODEL), ...)`.

    It needs the `harness` extra.

    Args:
        model: What `lmkit.load` takes, or what it has returned.
        batch_size: The most sequences to run at once. By default, a batch is limited by its tokens.
        max_length: The most tokens that the model reads at once. By default it uses all its positions.
        **options: Further arguments of `lmkit.load`, such as `device` and `user_dir`.
    """
    import_extra("lm_eval", "harness", "lm-evaluation-harness")
    from lmkit.inference.harness_adapter import HarnessAdapter

    return HarnessAdapter(model, batch_size, max_length, **options)
