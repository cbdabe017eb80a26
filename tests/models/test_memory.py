"""The loss in chunks and attention in blocks give what the plain ones do."""

import sys

import pytest
import torch
from lm_models import GPT, attention, gpt, loss
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from tests.support.processes import run_python
from tests.support.training import three_stages, tiny_gpt, trainer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("mixed", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_chunks_give_the_same_losses_and_gradients(monkeypatch, device, mixed, tolerance):
    torch.manual_seed(0)
    hidden, head = (torch.randn(each, device=device, requires_grad=True) for each in ((3, 7, 8), (50, 8)))
    labels = torch.randint(50, (3, 7), device=device)
    labels[0], labels[2, 3] = -100, -100
    seen = []
    for limit in (2**26, 200):
        monkeypatch.setattr(loss, "CHUNK_LOGITS", limit)
        with torch.autocast(device, torch.bfloat16, enabled=mixed):
            total, each = loss.head_loss(hidden, head, labels)
        seen.append([total, each, *torch.autograd.grad(total / 3, (hidden, head))])
    for plain, chunked in zip(*seen, strict=True):
        assert (plain - chunked).norm() <= tolerance * plain.norm()


def test_a_fit_in_chunks_scores_the_same(tmp_path, data, monkeypatch):
    trainer(tmp_path).fit(tiny_gpt(), data)
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 2000)
    trainer(tmp_path).fit(tiny_gpt(), chunked := three_stages(tmp_path))
    assert chunked.history.stage_end_losses() == pytest.approx(data.history.stage_end_losses(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_training_and_validation_never_hold_all_logits():
    script = """if True:
        import re, torch
        from lm_models import GPTModule

        def peak():
            return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

        module = GPTModule(layers=1, width=8, vocab_size=50257)
        module.configure_model()
        ids, before = torch.randint(50257, (16, 512)), peak()
        module.gpt(ids, labels=ids).total.backward()
        with torch.inference_mode():
            module.validation_step((ids, ids), 0)
        print(peak() - before)
    """
    assert int(run_python("-c", script).splitlines()[-1]) < 1e9  # The logits alone are 1.6e9.


def positions(device="cpu"):
    """Documents shorter and longer than a block, borders on and beside a block's, and a row that goes on."""
    rows = [[600], [128, 128, 344], [1, 126, 2, 400, 71], [300, *[3] * 100]]
    made = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    made[3, :300] += 50
    return made.to(device)


def test_the_block_table_is_torchs_own():
    dense, ours = attention.dense_mask(positions()), attention.block_mask(positions())
    torchs = create_block_mask(lambda b, h, q, k: dense[b, 0, q, k], 4, None, 600, 600, device="cpu")
    assert torch.equal(ours.to_dense(), torchs.to_dense())
    assert torch.equal(ours.full_kv_num_blocks, torchs.full_kv_num_blocks)
    index = torch.arange(600)
    assert torch.equal(ours.mask_mod(torch.arange(4)[:, None, None], 0, index[:, None], index), dense[:, 0])


def random_gpt(architecture):
    torch.manual_seed(0)
    model = GPT(vocab_size=20, layers=2, heads=2, width=32, architecture=architecture)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return model


@pytest.mark.slow
@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="flex attention's CPU kernel needs AVX2")
@torch.no_grad()  # On a CPU it has no backward pass.
def test_flex_attention_gives_the_masks_logits(monkeypatch):
    model, ids = random_gpt("modern"), torch.randint(20, (4, 600))
    dense = model(ids, positions())
    monkeypatch.setattr(gpt, "document_mask", lambda position_ids, *_: attention.block_mask(position_ids))
    assert torch.allclose(model(ids, positions()), dense, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["classic", "modern"])
@pytest.mark.parametrize("compiled", [False, True])
def test_on_cuda_flex_attention_gives_the_masks_gradients(architecture, compiled):
    assert isinstance(attention.document_mask(positions("cuda"), 16, 0.0), BlockMask)
    seen = []
    for device in ("cpu", "cuda"):
        model, ids = random_gpt(architecture).to(device), torch.randint(20, (4, 600)).to(device)
        if compiled and device == "cuda":
            model.compile()
        total, each = model(ids, positions(device), ids.roll(1))
        seen.append([each, *torch.autograd.grad(total, list(model.parameters()))])
    for dense, flex in zip(*seen, strict=True):
        assert (dense - flex.cpu()).norm() <= 2e-3 * dense.norm()
