"""Turning generated tokens into text as they arrive, with work that grows linearly with their number."""

from collections.abc import Callable, Collection, Iterable, Iterator

_WINDOW = 8  # once this many tokens are yielded, they become the context for decoding the next ones
_REDECODE_SHARE = 32  # a longer window is decoded again only after growing by 1/32, which keeps the work linear


def stream_text(
    tokens: Iterable[int],
    prompt: list[int],
    continuation: Callable[[list[int], list[int]], str],
    stops: Collection[int],
) -> Iterator[str]:
    """Yield the text of `tokens` in pieces. `continuation(context, ids)` is the text that `ids` add to `context`.

    A token's text depends on its neighbours, so tokens are decoded in a short window, after the previous window.
    """
    context, shown, next_length = prompt, 0, 1
    window: list[int] = []
    for token in tokens:
        window.append(token)
        if len(window) < next_length:
            continue
        text = continuation(context, window)
        complete = text.rstrip("\ufffd")  # the last character may still lack some of its bytes
        if len(complete) > shown:
            yield complete[shown:]
            shown = len(complete)
        # The text leaves out a final stop token, and a blank context would make the next word lose its space.
        if len(window) >= _WINDOW and text == complete and text.strip() and token not in stops:
            context, window, shown = window, [], 0
        next_length = len(window) + 1 + len(window) // _REDECODE_SHARE
    if rest := continuation(context, window)[shown:]:
        yield rest
