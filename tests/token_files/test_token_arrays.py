import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from lm_datamodules.errors import ConfigError, SourceError, StoreError
from lm_datamodules.sources.tokens import RandomTokenSource, TokenArraySource
from tests.support.token_files import ENDS, IDS, ends_of, ids_of, stream_of


@pytest.fixture
def load(tmp_path):
    def load(source, vocab_size=258):
        source.attach(tmp_path)
        return stream_of(source, vocab_size)

    return load


def test_the_same_ids_are_written_once_however_they_are_held(load, tmp_path):
    sources = [TokenArraySource(ids) for ids in (IDS, np.array(IDS, ">u4"), np.repeat(IDS, 2)[::2])]
    written = set()
    for source in sources:
        assert (ids_of(load(source)), ends_of(load(source))) == (IDS, ENDS)
        assert source.identity() == sources[0].identity()
        written |= {(file, file.stat().st_ino) for file in (tmp_path / "inputs").iterdir()}
    assert len(written) == 1
    assert TokenArraySource(IDS[::-1]).identity() != sources[0].identity()


def test_large_ids_are_not_wrapped(load):
    assert ids_of(load(TokenArraySource([65_535, 65_536]), 65_537)) == [65_535, 65_536]


def test_a_shortened_copy_is_written_again(load):
    source = TokenArraySource(IDS)
    load(source)
    Path(source.token_files(258)[0].tokens.path).write_bytes(b"\0\0")
    assert ids_of(load(source)) == IDS


@pytest.mark.parametrize(("bad", "message"), [(258, "id 258 at token 1"), (-1, "negative id -1 at token 1")])
def test_ids_outside_the_vocabulary(bad, message, load):
    with pytest.raises(SourceError, match=message):
        load(TokenArraySource([0, bad]))


@pytest.mark.parametrize("ids", [[], [1.0], [True], "text", [[1, 2]], [[1], [2, 3]], iter([1]), None])
def test_what_is_not_an_array_of_ids(ids):
    with pytest.raises(ConfigError, match="ids must be"):
        TokenArraySource(ids)


def test_random_ids_are_those_of_splitmix64(load):
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert ids_of(load(RandomTokenSource(tokens=3), 100_003)) == [value % 100_003 for value in published]


def test_random_ids_are_uniform_and_follow_the_seed(load):
    ids = load(RandomTokenSource(tokens=600_000, seed=1), 100).read(0, 600_000)
    counts = np.bincount(ids)
    assert len(counts) == 100 and ((counts - 6000) ** 2 / 6000).sum() < 150
    assert ids_of(load(RandomTokenSource(tokens=50, seed=1), 100)) == ids[:50].tolist()
    assert np.mean(ids[:300_000] == ids[262_144:562_144]) < 0.02
    assert np.mean(ids[:1000] == ids_of(load(RandomTokenSource(tokens=1000, seed=2), 100))) < 0.05


def test_random_ids_are_made_in_bounded_memory(load):
    tracemalloc.start()
    try:
        assert load(RandomTokenSource(tokens=12_000_000)).tokens == 12_000_000
        assert tracemalloc.get_traced_memory()[1] < 16_000_000
    finally:
        tracemalloc.stop()


def test_too_many_random_ids_for_the_disk(load):
    with pytest.raises(StoreError, match="free"):
        load(RandomTokenSource(tokens=10**18))


@pytest.mark.parametrize("settings", [{"tokens": 0}, {"tokens": 1.5}, {"tokens": True}, {"seed": -1}])
def test_bad_random_settings(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        RandomTokenSource(**{"tokens": 1, **settings})
