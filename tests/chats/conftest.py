import pytest

from tests.support.chats import stage_of, trained


@pytest.fixture
def train(tmp_path):
    """Takes what `stage_of` does, and gives a `Trained`."""
    return lambda *source, **settings: trained(stage_of(tmp_path, *source, **settings))
