"""The reporters that print rows of metrics on standard output."""

from lmkit.messages import emit
from lmkit.registry import register_reporter
from lmkit.training.reporters.base import Reporter, Row, to_json, to_line


@register_reporter("json")
class JsonReporter(Reporter):
    """Prints each row of logged metrics as a line of JSON, for `--log-format json`."""

    def row(self, row: Row) -> None:
        emit(to_json(row))


@register_reporter("simple")
class LineReporter(Reporter):
    """Prints each row of logged metrics as a line of text, for `--log-format simple`."""

    def row(self, row: Row) -> None:
        emit(to_line(row))


@register_reporter("none")
class EvaluationReporter(Reporter):
    """Prints the metrics of validations and not those of training, for `--log-format none`."""

    def row(self, row: Row) -> None:
        if "gnorm" not in row:
            emit(to_line(row))
