"""The wsd schedule, and schedules for other modules and optimizers."""

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lm_models import GPTModule, LearningRateSchedule

from lm_datamodules import LMDataError
from tests.support.training import Recorder, three_stages, tiny_gpt, trainer

BARE = {"warmup_fraction": 0.0, "final_lr_fraction": 0.0}


def rates(folder, model, data, *callbacks, checkpoint=None):
    recorder = Recorder()
    trainer(folder, callbacks=[recorder, *callbacks]).fit(model, data, ckpt_path=checkpoint)
    return list(recorder.rates.values())


class Bigram(LightningModule):
    def __init__(self):
        super().__init__()
        self.table, self.bias = torch.nn.Embedding(258, 258), torch.nn.Parameter(torch.zeros(258))

    def training_step(self, batch, batch_idx):
        logits = self.table(batch["input_ids"]) + self.bias
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"])

    def configure_optimizers(self):
        return torch.optim.SGD([{"params": [self.bias], "lr": 2.0}, {"params": self.table.parameters()}], 0.5)


def test_wsd_rises_holds_and_falls_in_lines(tmp_path, data):
    model = tiny_gpt(schedule="wsd", warmup_fraction=1 / 7, decay_fraction=0.25, final_lr_fraction=0.3)
    expected = [0.25, 0.5, 0.75, *[1] * 18, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3]
    assert rates(tmp_path, model, data) == pytest.approx([each / 100 for each in expected])


def test_one_stable_checkpoint_branches_into_decays_of_any_length(tmp_path, data):
    settings = {"schedule": "wsd", "decay_stage": "c", "warmup_fraction": 0.2, "final_lr_fraction": 0.0}
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=19)
    short = rates(tmp_path, tiny_gpt(**settings), data, saver)
    assert short[18:] == pytest.approx([n / 900 for n in range(9, -1, -1)])

    whole, branch = tiny_gpt(**settings), tiny_gpt(**settings)
    long = rates(tmp_path, whole, three_stages(tmp_path, c={"epochs": 2}))
    assert long == pytest.approx(short[:19] + [n / 1800 for n in range(17, -1, -1)])
    rates(tmp_path, branch, three_stages(tmp_path, c={"epochs": 2}), checkpoint=tmp_path / "step=19.ckpt")
    assert torch.equal(whole.gpt.embedding.weight, branch.gpt.embedding.weight)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decay_fraction": 0.5}, "need `schedule: wsd`"),
        ({"schedule": "linear"}, "must be cosine or wsd"),
        ({"schedule": "wsd", "decay_fraction": 1.5}, "from 0 to 1"),
        ({"schedule": "wsd", "decay_fraction": 0.5, "decay_stage": "c"}, "can't go with"),
        ({"schedule": "wsd", "decay_stage": "C"}, "the stages are a, b, c. Did you mean `c`"),
        ({"betas": (0.9, 1.0)}, r"`betas` in \[0, 1\)"),
    ],
)
def test_bad_settings(tmp_path, data, settings, message):
    with pytest.raises(LMDataError, match=message):
        trainer(tmp_path).fit(tiny_gpt(**settings), data)


def test_any_module_gets_it_from_a_callback_and_resumes(tmp_path, data):
    def schedule():
        return LearningRateSchedule("wsd", decay_fraction=1.0, warmup_fraction=0.0, final_lr_fraction=0.3)

    model, saver = Bigram(), ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=19)
    whole = rates(tmp_path, model, data, schedule(), saver)
    assert whole == pytest.approx([2 - step / 20 for step in range(1, 29)])
    assert [group["lr"] for group in model.trainer.optimizers[0].param_groups] == pytest.approx([0.6, 0.15])
    resumed = rates(
        tmp_path, Bigram(), three_stages(tmp_path), schedule(), checkpoint=tmp_path / "step=19.ckpt"
    )
    assert resumed == whole[19:]


def test_two_schedules_are_refused(tmp_path, data):
    with pytest.raises(LMDataError, match="a learning-rate schedule of its own"):
        rates(tmp_path, tiny_gpt(), data, LearningRateSchedule())


def test_a_subclass_may_bring_its_own_optimizer_or_scheduler(tmp_path, data):
    class OwnOptimizer(GPTModule):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.28)

    class OwnScheduler(OwnOptimizer):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    settings = {"layers": 1, "width": 8, "schedule": "wsd", "decay_fraction": 1.0, **BARE}
    assert rates(tmp_path, OwnOptimizer(**settings), data) == pytest.approx(
        [n / 100 for n in range(27, -1, -1)]
    )
    own = rates(tmp_path, OwnScheduler(**settings), three_stages(tmp_path))
    assert (own[0], own[-1]) == pytest.approx((0.28, 0.035))


def test_a_subclass_may_have_arguments_named_as_the_recipes_settings(tmp_path, data):
    class Own(GPTModule):
        def __init__(self, schedule="linear", decay_fraction=0.2, architecture="wide", optimizer="muon"):
            super().__init__(layers=1, width=8)

    model = Own()
    assert rates(tmp_path, model, data)[-1] == pytest.approx(1e-4)
    assert type(model.trainer.optimizers[0]) is torch.optim.AdamW
    assert model.hparams["schedule"] == "linear"


@pytest.mark.parametrize("hook", ["setup", "configure_callbacks"])
def test_a_subclass_that_replaces_a_hook_keeps_the_schedule(tmp_path, data, hook):
    model = type("Own", (GPTModule,), {hook: lambda self, stage=None: None})(layers=1, width=8)
    assert rates(tmp_path, model, data)[-1] == pytest.approx(1e-4)


def test_the_rate_that_a_finder_callback_chooses_is_the_peak(tmp_path, data):
    model = tiny_gpt(schedule="wsd", decay_fraction=0.0, **BARE)
    seen = rates(tmp_path, model, data, LearningRateFinder(num_training_steps=20, max_lr=1e-3))
    assert seen[-1] == pytest.approx(model.hparams["learning_rate"])
    assert seen[-1] <= 1e-3
