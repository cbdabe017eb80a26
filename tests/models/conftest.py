import pytest

from tests.support.training import three_stages, write_corpora


@pytest.fixture
def data(tmp_path):
    write_corpora(tmp_path)
    return three_stages(tmp_path)
