"""A public method that was renamed can still be called, overridden and set under its old name."""

import lmkit


class Mixin:
    @property
    def frame(self):
        return [7], [8]


def task_of(kind):
    return kind(lmkit.MaskedLMConfig(), lmkit.WhitespaceTokenizer(lmkit.Dictionary(), {}), {})


def test_an_override_of_the_old_name_reaches_lmkit_and_may_call_its_parent():
    class Old(lmkit.MaskedLMTask):
        @property
        def frame(self):
            opening, closing = super().frame
            return [*opening, 3], closing

    class Mixed(Mixin, lmkit.MaskedLMTask):
        pass

    assert task_of(lmkit.MaskedLMTask).frame == task_of(lmkit.MaskedLMTask).special_tokens_around == ([0], [2])
    assert task_of(Old).encode("") == [0, 3, 2]
    assert task_of(Mixed).encode("") == [7, 8]


def test_setting_the_old_name_sets_the_new_one():
    tokenizer = lmkit.WhitespaceTokenizer(lmkit.Dictionary(), {})
    tokenizer.frame = ([1], [])
    assert tokenizer.special_tokens_around == ([1], [])


def test_a_criterions_figures_are_its_log_row():
    class Old(lmkit.Criterion):
        def figures(self, figures, sums):
            return super().figures(figures, sums) | {"mine": 1}

    assert Old(None, None).log_row({}, {}) == {"mine": 1}
    assert lmkit.Criterion(None, None).figures(figures={"a": 1}, sums={}) == {"a": 1}
