"""CausalLMModule, on tiny models with random weights."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lm_models import CausalLMModule

from lm_datamodules import LMDataError
from lm_datamodules.trainer.init_from import InitFrom
from tests.support.training import three_stages, trainer

transformers = pytest.importorskip("transformers")

SHAPE = {"vocab_size": 258, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PACKED = {"every": {"position_ids": True}}


def saved(folder, kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, intermediate_size=32, **SHAPE | settings)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder / kind)
    return folder / kind


def test_its_loss_is_the_models_own(tmp_path, data):
    module = CausalLMModule(saved(tmp_path, initializer_range=0.5))
    scores = trainer(tmp_path, limit_val_batches=1).validate(module, data)[0]
    batch = next(iter(data.val_dataloader()["a"]))
    whole = torch.cat([batch["input_ids"], batch["labels"][:, -1:].clamp(min=0)], 1)
    own = module.model(whole, labels=torch.cat([whole[:, :1], batch["labels"]], 1)).loss
    assert scores["val/a/loss"] == pytest.approx(own.item())


@pytest.mark.parametrize("settings", [{}, {"pretrained": False, "gradient_checkpointing": True}], ids=str)
def test_it_learns_in_float32_with_dropout_and_resumes(tmp_path, data, settings):
    folder = saved(tmp_path, attention_dropout=0.1, tie_word_embeddings=True)
    whole, resumed, started = (CausalLMModule(folder, learning_rate=0.01, **settings) for _ in range(3))
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=14, save_top_k=-1)
    trainer(tmp_path, callbacks=[saver]).fit(whole, data)
    assert data.history.stage_end_losses()["c"] < 4.5
    assert (whole.model.training, whole.model.dtype) == (True, torch.float32)

    trainer(tmp_path).fit(resumed, three_stages(tmp_path), ckpt_path=tmp_path / "step=14.ckpt")
    start = InitFrom(str(tmp_path / "step=28.ckpt"))
    trainer(tmp_path, callbacks=[start], max_steps=0).fit(started, three_stages(tmp_path))
    for other in (resumed, started, CausalLMModule.load_from_checkpoint(tmp_path / "step=28.ckpt")):
        assert torch.equal(other.model.lm_head.weight, whole.model.lm_head.weight)


def test_documents_stay_apart_or_the_model_is_refused(tmp_path, data):
    module = CausalLMModule(saved(tmp_path, initializer_range=0.5))
    trainer(tmp_path, max_steps=1).fit(module, three_stages(tmp_path, **PACKED))
    packed = module(torch.tensor([[1, 2, 3, 4, 5]]), torch.tensor([[0, 1, 2, 0, 1]]))
    assert torch.allclose(packed[:, 3:], module(torch.tensor([[4, 5]])), atol=1e-5)
    with pytest.raises(LMDataError, match="BloomForCausalLM lets a document see the one before"):
        trainer(tmp_path).fit(CausalLMModule(saved(tmp_path, "bloom")), three_stages(tmp_path, **PACKED))


def test_a_model_that_does_not_fit_is_refused(tmp_path, data):
    with pytest.raises(LMDataError, match="Can't load the model"):
        trainer(tmp_path).fit(CausalLMModule(tmp_path), data)
    with pytest.raises(LMDataError, match="is 100, but the tokenizer has 258"):
        trainer(tmp_path).fit(CausalLMModule(saved(tmp_path, vocab_size=100)), data)

    from tokenizers import Tokenizer, models

    Tokenizer(models.BPE({"a": 0}, [])).save(str(saved(tmp_path) / "tokenizer.json"))
    with pytest.raises(LMDataError, match=r"the data's \(bytes\) gives other ids"):
        trainer(tmp_path).fit(CausalLMModule(tmp_path / "llama"), data)
