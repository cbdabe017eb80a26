"""What would otherwise be ignored, serve the same batches again or run for ever is refused."""

from itertools import islice

import pytest

from lm_datamodules import LMDataError, ShakespeareDataModule, StageDataModule
from tests.support.data import ready
from tests.support.numbered import corpus, curriculum, epochs, stage, targets, tokenizer


def lone(**settings):
    return stage("a", "a", tokenizer=tokenizer(), **settings)


class TestAssigningASetting:
    @pytest.mark.parametrize(
        ("build", "setting"),
        [
            *((lone, name) for name in ("epochs", "seq_len", "batch_size", "source", "seed", "tokenizer")),
            *((lambda: curriculum(stage("a", "a")), name) for name in ("stages", "seed", "epochs", "mix")),
            *((lambda: corpus("a"), name) for name in ("max_passes", "packing", "name")),
            (ShakespeareDataModule, "seq_len"),
        ],
    )
    def test_is_refused(self, build, setting):
        with pytest.raises(LMDataError, match=f"Setting `{setting}` would change no batch. Build the"):
            setattr(build(), setting, 3)

    def test_but_a_subclass_keeps_its_arguments_and_attributes(self):
        class Mine(StageDataModule):
            def __init__(self, batch_size, note):
                super().__init__(name="a", source="a.txt", seq_len=8, batch_size=batch_size)
                self.batch_size = batch_size
                self.note = note

        data = Mine(4, "first")
        data.note = "second"
        assert (data.batch_size, data.note) == (4, "second")


class TestALoaderWithoutAnEpoch:
    @pytest.mark.parametrize(
        "build", [lambda: lone(epochs=2), lambda: curriculum(stage("a", "a"), stage("b", "b"))]
    )
    def test_is_refused_in_a_run_of_several(self, build):
        with pytest.raises(LMDataError, match=r"2 epochs, and a loader serves one\. Give `epoch`"):
            ready(build()).train_dataloader()

    @pytest.mark.parametrize("workers", [0, 1])
    def test_of_a_stage_that_repeats_moves_on_once_it_is_read_to_its_end(self, workers):
        expected = epochs(lone(epochs=3))
        loader = ready(lone(num_workers=workers)).train_dataloader()
        assert targets(islice(loader, 5)) == expected[0][:5]
        assert [targets(loader) for _ in range(3)] == expected

    def test_and_so_does_a_new_loader(self):
        data = ready(lone())
        assert len(data.train_dataloader()) == 200
        assert [targets(data.train_dataloader()) for _ in range(3)] == epochs(lone(epochs=3))

    def test_and_only_once_where_a_loop_also_sets_the_samplers_epoch(self):
        loader = ready(lone()).train_dataloader()
        for epoch, expected in enumerate(epochs(lone(epochs=3))):
            loader.sampler.set_epoch(epoch)
            assert targets(loader) == expected

    def test_and_resumes_in_a_later_pass(self):
        loader = ready(lone()).train_dataloader()
        targets(loader)
        targets(islice(loader, 5))
        resumed = ready(lone()).train_dataloader()
        resumed.load_state_dict(loader.state_dict())
        _, second, third = epochs(lone(epochs=3))
        assert [targets(resumed), targets(resumed)] == [second[5:], third]

    def test_with_an_epoch_it_serves_that_one_each_time(self):
        loader = ready(lone()).train_dataloader(epoch=1)
        assert targets(loader) == targets(loader) == epochs(lone(epochs=2))[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epochs": 10**6}, "up to 100,000 `epochs`"),
        ({"seq_len": 10**9, "drop_last": False}, "16,777,216"),
        ({"seq_len": 2**20, "batch_size": 2**10, "drop_last": False}, "over the limit of 268,435,456 tokens"),
        (
            {"mix": {"b": [0.1, 0.5]}, "tokens_per_epoch": 10**15},
            "a ramp can span up to 100,000,000,000 rows",
        ),
        ({"tokens_per_epoch": 10**18, "epochs": 9}, "a stage can have up to 4.6e.18 tokens"),
    ],
)
def test_a_size_past_a_limit(settings, message):
    with pytest.raises(LMDataError, match=message) as caught:
        ready(curriculum(stage("c", "c"), stage("a", "a", **settings), corpora=[corpus("b")]))
    assert caught.value.stage == "a"


def test_an_error_carries_its_stage():
    with pytest.raises(LMDataError) as caught:
        ready(curriculum(stage("a", "a"), stage("b", "b", seq_len=4000)))
    assert caught.value.stage == "b"
