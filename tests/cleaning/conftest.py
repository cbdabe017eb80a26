import itertools

import pytest

from tests.support.data import write_jsonl


@pytest.fixture
def file(tmp_path):
    """Writes texts to a new file, and gives its path."""
    numbers = itertools.count()
    return lambda texts: write_jsonl(tmp_path / f"{next(numbers)}.jsonl", texts)
