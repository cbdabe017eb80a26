"""The Trainer's other features either work with the DataModules, or are refused with the remedy."""

import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lm_datamodules import LMDataError, LMDataWarning
from lm_datamodules.history import Validation
from tests.support.data import ready, rows, stage
from tests.support.ddp_job import RankRecorder, collect
from tests.support.processes import free_port
from tests.support.reading import lines_run
from tests.support.training import three_stages, tiny_gpt, trainer, write_corpora


@pytest.fixture
def data(tmp_path):
    write_corpora(tmp_path)
    return three_stages(tmp_path)


class Slow(Callback):
    """The last rank takes its time, so the ranks' clocks reach an interval in different batches."""

    def on_train_batch_end(self, trainer, *_):
        time.sleep(0.05 * (trainer.global_rank + 1 == trainer.world_size))


class TestTimedValidation:
    @pytest.mark.parametrize("ranks", [1, 2])
    def test_it_comes_by_the_clock_and_at_each_stages_end(self, tmp_path, data, ranks, monkeypatch):
        monkeypatch.setenv("MASTER_PORT", str(free_port()))
        settings = {"devices": ranks, "strategy": "ddp_fork" if ranks > 1 else "auto"}
        settings |= {"val_check_interval": timedelta(seconds=0.12), "enable_progress_bar": True}
        fitter = trainer(tmp_path, callbacks=[RankRecorder(tmp_path), Slow()], **settings)
        fitter.fit(tiny_gpt(), three_stages(tmp_path, batch_size=2 // ranks))
        validations = collect(tmp_path)["history"]["validations"]
        assert [each["step"] for each in validations if each["stage_end"]] == [5, 19, 28]
        assert 6 <= len(validations) <= 18

    def test_a_long_interval_leaves_the_stages_ends_and_resumes(self, tmp_path, data):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=7, save_top_k=-1)
        for checkpoint in (None, tmp_path / "step=7.ckpt"):
            data, fitter = (
                three_stages(tmp_path),
                trainer(
                    tmp_path,
                    callbacks=[saver, EarlyStopping("val/loss", patience=9)],
                    val_check_interval="00:01:00:00",
                ),
            )
            fitter.fit(tiny_gpt(), data, ckpt_path=checkpoint)
            assert [each.step for each in data.history.validations] == [5, 19, 28]


class Normed(LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = torch.nn.Embedding(258, 2), torch.nn.BatchNorm1d(2)

    def training_step(self, batch):
        return (self.norm(self.embedding(batch["input_ids"].flatten())) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class TestWeightAveraging:
    def weights(self, folder, *callbacks, checkpoint=None):
        model = tiny_gpt()
        fitter = trainer(folder, callbacks=list(callbacks))
        # torch 2.6 puts a method in the state of its averaging scheduler.
        fitter.fit(model, three_stages(folder), ckpt_path=checkpoint, weights_only=False)
        return model.gpt.embedding.weight

    @pytest.mark.filterwarnings("ignore:You're using the WeightAveraging")
    def test_a_moving_average_of_the_default_gpt_resumes_exactly(self, tmp_path, data):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=8, save_top_k=-1)
        averaged = self.weights(tmp_path, EMAWeightAveraging(decay=0.8), saver)
        assert not torch.allclose(averaged, self.weights(tmp_path))
        resumed = self.weights(tmp_path, EMAWeightAveraging(decay=0.8), checkpoint=tmp_path / "step=8.ckpt")
        assert torch.equal(resumed, averaged)

    def test_stochastic_averaging_ends_on_the_gpts_mean(self, tmp_path, data):
        starts = []

        class Watch(Callback):
            def on_train_epoch_start(self, trainer, module):
                starts.append(module.gpt.embedding.weight.detach().clone())

        averaged = self.weights(tmp_path, StochasticWeightAveraging(0.01, swa_epoch_start=2), Watch())
        assert torch.allclose(averaged, torch.stack(starts[1:]).mean(0), atol=1e-6)

    def test_stochastic_averaging_resumes_in_mid_epoch(self, tmp_path, data):
        def averaging():
            return StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2)

        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
        whole = self.weights(tmp_path, averaging(), saver)
        for step in (3, 9, 18, 24):
            assert torch.equal(
                self.weights(tmp_path, averaging(), checkpoint=tmp_path / f"step={step}.ckpt"), whole
            )

    @pytest.mark.parametrize(("max_epochs", "steps"), [(None, 28), (3, 19)])
    def test_batch_norms_get_their_extra_epoch(self, tmp_path, data, max_epochs, steps):
        model, averaging = Normed(), StochasticWeightAveraging(0.01, swa_epoch_start=2)
        trainer(tmp_path, callbacks=[averaging], max_epochs=max_epochs, limit_val_batches=0).fit(model, data)
        assert model.norm.num_batches_tracked == 9
        assert data.progress.step == steps


def test_deepspeed_finds_the_batch_size(tmp_path, data):
    sizes = []

    class Asks(Callback):
        # The strategy can't be built without DeepSpeed, but this method of it needs nothing else.
        def setup(self, trainer, module, stage):
            sizes.append(DeepSpeedStrategy._auto_select_batch_size(SimpleNamespace(lightning_module=module)))

    trainer(tmp_path, callbacks=[Asks()], max_steps=1).fit(tiny_gpt(), data)
    assert sizes == [2]


def test_predict_takes_our_loaders(tmp_path, data):
    model = tiny_gpt()
    trainer(tmp_path, max_steps=1).fit(model, data)
    for loader in (data.val_dataloader()["b"], data.train_dataloader(epoch=1)):
        logits = trainer(tmp_path).predict(model, loader)
        for got, batch in zip(logits, loader, strict=True):
            assert torch.allclose(got, model(batch["input_ids"]), atol=1e-5)
    with pytest.raises(LMDataError, match=r"trainer.predict\(model, data.val_dataloader\(\)\)"):
        trainer(tmp_path).predict(model, data)


def test_a_loader_can_be_rebuilt_from_its_parts(data):
    ours = ready(data).train_dataloader(epoch=0)
    rebuilt = DataLoader(ours.dataset, None, sampler=ours.sampler, collate_fn=ours.collate_fn)
    assert rows(rebuilt) == rows(ours)


def test_a_failed_start_saves_nothing(tmp_path, data):
    class Fails(Callback):
        def on_fit_start(self, *_):
            raise MemoryError

    with pytest.raises(MemoryError):
        trainer(tmp_path, callbacks=[Fails(), OnExceptionCheckpoint(tmp_path)]).fit(tiny_gpt(), data)
    assert not list(tmp_path.rglob("*.ckpt"))


def test_the_batch_size_finder_is_refused(tmp_path, data):
    for each in (data, stage(source=tmp_path / "A.jsonl", epochs=1)):
        with pytest.raises(LMDataError, match=r"batch size finder .* Try a `batch_size`"):
            Tuner(trainer(tmp_path)).scale_batch_size(tiny_gpt(), datamodule=each)


def test_the_other_packages_trainer_is_refused(tmp_path, data):
    import pytorch_lightning

    class Theirs(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        training_step, configure_optimizers = Normed.training_step, Normed.configure_optimizers

    for arguments in ({"datamodule": data}, {"train_dataloaders": data}):
        fitter = pytorch_lightning.Trainer(default_root_dir=tmp_path, max_steps=1, accelerator="cpu")
        with pytest.raises(LMDataError, match=r"from `lightning.pytorch`"):
            fitter.fit(Theirs(), **arguments)


@pytest.mark.parametrize("hook", ["setup", "on_train_start", "on_train_epoch_start", "on_train_batch_start"])
def test_a_callback_that_sets_the_accumulation_is_refused_before_a_step(tmp_path, data, hook):
    def double(self, trainer, *_, **__):
        trainer.accumulate_grad_batches = 2

    fitter = trainer(tmp_path, callbacks=[type("Doubler", (Callback,), {hook: double})()])
    with pytest.raises(LMDataError, match=r"to 2 in epoch 0, .* GradientAccumulationScheduler"):
        fitter.fit(tiny_gpt(), data)
    assert fitter.global_step == 0


@pytest.mark.parametrize("through_a_file", [False, True])
def test_other_data_under_a_stages_name_has_no_forgetting(tmp_path, data, through_a_file):
    model, fitter = tiny_gpt(), trainer(tmp_path)
    fitter.fit(model, data)
    if through_a_file:
        fitter.save_checkpoint(tmp_path / "end.ckpt", weights_only=False)
        fitter.validate(model, data, ckpt_path=tmp_path / "end.ckpt")
    assert "val/a/forgetting" in fitter.validate(model, data)[0]
    with pytest.warns(LMDataWarning, match=r"rows of \['a'\] are not those"):
        figures = fitter.validate(model, three_stages(tmp_path, a={"source": tmp_path / "C.jsonl"}))[0]
    assert [key for key in figures if "forgetting" in key] == ["val/b/forgetting", "val/c/forgetting"]


def test_a_plain_loop_names_its_data_parallel_rank(tmp_path, data):
    whole, halves = ready(data), [three_stages(tmp_path, batch_size=1) for _ in range(2)]
    for rank, half in enumerate(halves):
        half.setup("fit", rank=rank, world_size=2)
        assert rows(half.train_dataloader(epoch=1)) == rows(whole.train_dataloader(epoch=1))[rank::2]
        assert half.total_steps == whole.total_steps
    scored = [row for half in halves for row in rows(half.val_dataloader()["a"], "labels") if max(row) >= 0]
    assert scored == [row for row in rows(whole.val_dataloader()["a"], "labels") if max(row) >= 0]
    for wrong in ({"rank": 1}, {"rank": 2, "world_size": 2}):
        with pytest.raises(LMDataError, match="`world_size`"):
            data.setup("fit", **wrong)


class ReadBacks(Callback):
    """The steps in which a tensor's value was read, from one batch's start to the next one's."""

    def __init__(self, monkeypatch):
        self.steps, self.step = set(), None
        for name in ("item", "tolist", "__bool__", "__float__", "__int__"):
            monkeypatch.setattr(torch.Tensor, name, self.watching(getattr(torch.Tensor, name)))

    def watching(self, method):
        def watched(tensor):
            self.steps.add(self.step)
            return method(tensor)

        return watched

    def on_train_batch_start(self, trainer, *_):
        self.step = trainer.global_step

    def on_train_end(self, trainer, module):
        Path(trainer.default_root_dir, f"read{trainer.global_rank}").write_text(
            str(sorted(self.steps - {None}))
        )


@pytest.mark.parametrize("ranks", [1, 2])
def test_only_logged_steps_read_a_value_back(tmp_path, data, monkeypatch, ranks):
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    lone = stage(source=tmp_path / "A.jsonl", batch_size=1, epochs=1, val_fraction=0)
    settings = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 10, "enable_progress_bar": True}
    settings |= {"devices": ranks, "strategy": "ddp_fork" if ranks > 1 else "auto", "gradient_clip_val": 1}
    trainer(tmp_path, callbacks=[ReadBacks(monkeypatch)], max_steps=40, **settings).fit(tiny_gpt(), lone)
    for rank in range(ranks):
        assert (tmp_path / f"read{rank}").read_text() == "[0, 9, 19, 29, 39]"


@pytest.mark.parametrize(("before", "after"), [(1.0, None), (None, 1.0)])
def test_float16_resumes_with_and_without_clipping(tmp_path, data, before, after):
    def fit(clip, **settings):
        scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        return trainer(tmp_path, plugins=[scaled], gradient_clip_val=clip, **settings)

    first = fit(before, max_steps=3)
    first.fit(tiny_gpt(), data)
    first.save_checkpoint(tmp_path / "a.ckpt", weights_only=False)
    second = fit(after, max_steps=6)
    second.fit(tiny_gpt(), three_stages(tmp_path), ckpt_path=tmp_path / "a.ckpt")
    assert second.global_step == 6
    assert [each["fused"] for each in second.optimizers[0].param_groups] == [None if after else True] * 2


def test_a_long_history_adds_little_to_a_validation_or_a_save(tmp_path, data):
    def lines(earlier, steps):
        class Earlier(Callback):
            def on_train_start(self, trainer, module):
                scores = {name: {"loss": 1 / 3, "perplexity": 1 / 7, "bpb": 1 / 9} for name in "abc"}
                trainer.datamodule.history.validations += [
                    Validation(step, 0, "a", False, scores) for step in range(-earlier, 0)
                ]

        saver = ModelCheckpoint(tmp_path / str(earlier), every_n_train_steps=1)
        fitter = trainer(tmp_path, callbacks=[Earlier(), saver], val_check_interval=1, max_steps=steps)
        return lines_run(lambda: fitter.fit(tiny_gpt(), three_stages(tmp_path)))

    lines(0, 1)  # Imports, and tokenizes.
    short, long = (lines(earlier, 4) - lines(earlier, 2) for earlier in (0, 10_000))
    assert long < 2 * short
    trainer(tmp_path).validate(tiny_gpt(), data, ckpt_path=next((tmp_path / "10000").iterdir()))
