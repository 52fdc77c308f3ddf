from collections.abc import Callable

def instruction_sets() -> list[str]: ...

class Native:
    def __init__(self, instructions: str) -> None: ...
    attention: Callable[..., None]
    rotate: Callable[..., None]
    dropout_add: Callable[..., None]
    activate: Callable[..., None]
    cross_entropy: Callable[..., None]
