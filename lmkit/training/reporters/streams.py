"""Rows on standard output."""

from lmkit.messages import emit
from lmkit.registry import register_reporter
from lmkit.training.reporters.base import Reporter, Row, to_json, to_line


@register_reporter("json")
class JsonReporter(Reporter):
    def row(self, row: Row) -> None:
        emit(to_json(row))


@register_reporter("simple")
class LineReporter(Reporter):
    def row(self, row: Row) -> None:
        emit(to_line(row))


@register_reporter("none")
class EvaluationReporter(Reporter):
    """Only the results of evaluations."""

    def row(self, row: Row) -> None:
        if "gnorm" not in row:
            emit(to_line(row))
