"""The base of our sources that parse files."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from lm_datamodules.errors import BadRecordError
from lm_datamodules.sources.base import Source, skipped_records
from lm_datamodules.sources.records import RecordReader, iterating, located


class ParsedSource(Source):
    """A source that parses its own records, and so knows each one's line and which are broken."""

    @abstractmethod
    def _parsed(self, piece: Any) -> RecordReader:
        """A reader that pickles to less than the whole source."""

    def read(self, piece: Any) -> Iterator[Any]:
        with iterating(self._parsed(piece)()) as records:
            for record, origin, line in records:
                if not isinstance(record, BadRecordError):
                    yield record
                elif self.on_error != "skip":
                    raise located(record, origin, line)
                elif (broken := skipped_records.get()) is not None:
                    broken.append((record, origin, line))

    @property
    def _reads_as_parsed(self) -> bool:
        return type(self).read is ParsedSource.read

    def _record_readers(self) -> list[RecordReader]:
        return list(map(self._parsed, self.pieces())) if self._reads_as_parsed else super()._record_readers()
