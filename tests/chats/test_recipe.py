"""The module that docs/own-project.md gives for `transformers` models."""

import pytest
import torch

from tests.support.chats import assistant, stage_of, trained, user
from tests.support.processes import ROOT

transformers = pytest.importorskip("transformers")


@pytest.fixture(params=["GPT2", "Llama"])
def module(request):
    page, names = (ROOT / "docs" / "own-project.md").read_text(), {}
    start = page.index("```python\n", page.index("## A `transformers` model")) + len("```python\n")
    exec(page[start : page.index("\ndata = ", start)], names)
    torch.manual_seed(0)
    config = getattr(transformers, f"{request.param}Config")(
        vocab_size=274, hidden_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    return names["CausalLM"](transformers.AutoModelForCausalLM.from_config(config)).eval()


def batches(folder, source, **stage):
    data = stage_of(folder, source, stage={"batch_format": "hf", "seq_len": 64, **stage}, assistant_only=True)
    trained(data)
    return list(data.train_dataloader())


def test_its_loss_is_the_mean_over_the_targets_and_never_nan(module, tmp_path):
    without_targets = 0
    for batch in batches(tmp_path, "long_prompt.jsonl", packing="concat"):
        output, labels = module(batch), batch["labels"][0, 1:]
        by_hand = torch.nn.functional.cross_entropy(output.logits[0, :-1], labels).nan_to_num()
        assert torch.allclose(module.training_step(batch, 0), by_hand)
        without_targets += bool(labels.max() < 0)
    assert without_targets == 3


def test_attention_does_not_cross_documents(module, tmp_path):
    chats = [[user(text), assistant(text)] for text in "ab"]
    [batch] = batches(tmp_path, chats, position_ids=True, packing="best_fit")
    start, stop = (batch["position_ids"][0] == 0).nonzero()[1].item(), 40
    alone = {key: value[:, start:stop] for key, value in batch.items()}
    assert torch.allclose(module(batch).logits[:, start:stop], module(alone).logits, atol=1e-5)
