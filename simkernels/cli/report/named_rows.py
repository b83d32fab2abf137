"""The report's rows, with what the user's file says about each."""

from collections.abc import Iterator, Sequence

from simkernels.analysis.report import GeometryReport
from simkernels.analysis.report.labels import Label, plain
from simkernels.cli.spreadsheet import as_text
from simkernels.files.embeddings import Embeddings

_TITLES = ("finding", "row", "label", "suggested", "score", "group", "labels_differ")


class NamedRows:
    def __init__(self, report: GeometryReport, data: Embeddings) -> None:
        assert data.labels is not None
        self.suspects, self.outliers = report.suspects(None), report.outliers(None)
        self.duplicates = report.duplicates()
        self.texts, self._labels = data.texts, data.labels.ravel()
        self._ids = [] if data.ids is None else [data.ids]
        self.id_titles = ["id"] * len(self._ids)

    def label(self, row: int) -> Label:
        return plain(self._labels[row])

    def about(self, row: int) -> list[object]:
        """Its id, if it has one, and its texts."""
        return [column[row] for column in (*self._ids, *self.texts.values())]

    def labels_differ(self, group: Sequence[int]) -> bool:
        return len(set(map(self.label, group))) > 1

    def examples(self, group: Sequence[int], count: int) -> list[int]:
        """Rows with different labels come first."""
        firsts = {self.label(row): row for row in reversed(group)}
        return list(dict.fromkeys([*sorted(firsts.values()), *group[:count]]))[:count]

    def lines(self) -> Iterator[list[object]]:
        """The CSV of `--rows`."""
        titles = [*_TITLES, *self.id_titles]
        for title in map(as_text, self.texts):
            while title in titles:
                title += "_"
            titles.append(title)
        yield [*titles]
        for s in self.suspects:
            yield self._line("suspect", s.row, as_text(s.suggested), f"{s.score:.6g}", "", "")
        for number, group in enumerate(self.duplicates):
            differ = self.labels_differ(group)
            yield from (self._line("duplicate", row, "", "", number, differ) for row in group)
        for outlier in self.outliers:
            yield self._line("outlier", outlier.row, "", f"{outlier.score:.6g}", "", "")

    def _line(self, finding: str, row: int, *cells: object) -> list[object]:
        return [finding, row, as_text(self.label(row)), *cells, *map(as_text, self.about(row))]
