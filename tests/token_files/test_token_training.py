"""Ready-made tokens through a DataModule and the command line."""

import json

import lightning
import numpy as np
import pytest
import torch
import yaml

from lm_datamodules.cli import main
from lm_datamodules.datamodules.stage import StageDataModule
from lm_datamodules.errors import ResumeError, SourceError
from lm_datamodules.sources.tokens import RandomTokenSource, TokenArraySource
from tests.support.token_files import EOS, attached, datatrove, ids_of, llmc, megatron, nanogpt, stream_of

DOCUMENTS = [[*range(10 * number, 10 * number + 9), EOS] for number in range(20)]
IDS = [token for document in DOCUMENTS for token in document]


def stage(source, tmp_path, **settings):
    defaults = {"name": "s", "tokenizer": "bytes", "seq_len": 7, "batch_size": 2, "val_fraction": 0.1}
    return StageDataModule(source=source, cache_dir=tmp_path / "cache", **defaults | settings)


def ready(data):
    data.prepare_data()
    data.setup("fit")
    return data


def targets(batches):
    return [token for batch in batches for token in batch["labels"].flatten().tolist() if token != -100]


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(258, 258)
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(batch)
        return torch.nn.functional.cross_entropy(
            self.table(batch["input_ids"]).transpose(1, 2), batch["labels"]
        )

    def validation_step(self, batch):
        self.validated.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def npy(path):
    np.save(path, np.array(IDS))
    return path


def llmc_shards(folder):
    llmc(folder / "0.bin", IDS[:33])
    llmc(folder / "1.bin", IDS[33:])
    return folder


SOURCES = {
    "nanogpt": lambda folder: nanogpt(folder / "a.bin", IDS),
    "llmc": lambda folder: llmc_shards(folder / "shards"),
    "megatron": lambda folder: str(megatron(folder / "a.bin", DOCUMENTS, "<i4").with_suffix("")),
    "datatrove": lambda folder: [str(datatrove(folder / "a.ds", DOCUMENTS, "<u4"))],
    "npy": lambda folder: npy(folder / "a.npy"),
    "array": lambda folder: TokenArraySource(torch.tensor(IDS)),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_trainer_sees_every_token_once_and_validates_on_the_tail(kind, tmp_path):
    model = Recorder()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, num_sanity_val_steps=0, **quiet)
    trainer.fit(model, stage(SOURCES[kind](tmp_path), tmp_path, shuffle=False, drop_last=False))
    assert (targets(model.trained), targets(model.validated)) == (IDS[1:180], IDS[181:])


def test_a_loss_file_masks_labels(tmp_path):
    path = datatrove(tmp_path / "a.ds", DOCUMENTS, loss=[token % 2 for token in IDS])
    data = ready(stage(path, tmp_path, shuffle=False, drop_last=False))
    assert targets(data.train_dataloader()) == [token for token in IDS[1:180] if token % 2]


def test_positions_restart_where_the_index_says(tmp_path):
    path = megatron(tmp_path / "a.bin", [[1, 2, 3], [4, 5], [6, 7, 8, 9]])
    data = ready(stage(path, tmp_path, batch_size=1, val_fraction=0, position_ids=True))
    assert next(iter(data.train_dataloader()))["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0, 1]]


def test_random_tokens_fill_the_tokenizers_vocabulary(tmp_path):
    data = ready(stage(RandomTokenSource(tokens=10_000), tmp_path, batch_size=100))
    assert set(targets(data.train_dataloader())) == set(range(258))


def test_errors_name_the_stage(tmp_path):
    with pytest.raises(SourceError, match=r"Stage 's': .*a\.bin holds the id 50256"):
        ready(stage(nanogpt(tmp_path / "a.bin", [1, 50_256]), tmp_path))


def write_config(tmp_path, *stages):
    stages = [{"seq_len": 7, "batch_size": 2, "val_fraction": 0.2, **each} for each in stages]
    data = {"stages": stages, "tokenizer": "bytes", "cache_dir": str(tmp_path / "cache")}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"data": data}))
    return ["export", "--config", str(tmp_path / "config.yaml"), "--output", str(tmp_path / "out")]


def write_records(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return str(path)


@pytest.mark.parametrize("format", ["nanogpt", "llmc", "megatron", "datatrove"])
def test_the_export_command_writes_every_split_of_every_stage(format, tmp_path, capsys):
    texts = {f"Story number {number}." for number in range(40)}
    stories = write_records(tmp_path / "stories.jsonl", [{"text": text} for text in sorted(texts)])
    exam = write_records(tmp_path / "exam.jsonl", [{"text": "Exam"}])
    numbers = {"class_path": "lm_datamodules.TokenFileSource", "init_args": {"dtype": "uint32"}}
    numbers["init_args"]["path"] = str(nanogpt(tmp_path / "a.tokens", [97, 98, 99, EOS] * 5, "<u4"))
    stages = {"name": "stories", "source": stories, "test_source": exam}, {"name": "abc", "source": numbers}
    main([*write_config(tmp_path, *stages), "--format", format])

    found = {}
    for line in capsys.readouterr().out.splitlines()[1:]:
        name, split, tokens, dtype, path = line.split()
        ids = ids_of(stream_of(attached(path, tmp_path / "cache", format=format, dtype=dtype)))
        assert len(ids) == int(tokens) and ids[0 if format == "llmc" else -1] == EOS
        found[name, split] = (
            "".join("\n" if token == EOS else chr(token) for token in ids).strip().split("\n")
        )
    assert sorted(found.pop(("stories", "train")) + found.pop(("stories", "val"))) == sorted(texts)
    assert found == {("stories", "test"): ["Exam"], ("abc", "train"): ["abc"] * 4, ("abc", "val"): ["abc"]}


def test_the_export_command_refuses_to_lose_a_mask_or_replace_files(tmp_path):
    path = datatrove(tmp_path / "a.ds", DOCUMENTS, loss=[token % 2 for token in IDS])
    args = [*write_config(tmp_path, {"name": "s", "source": str(path)}), "--format", "nanogpt"]
    with pytest.raises(SystemExit, match=r"error: Stage 's': .*--drop-loss-mask"):
        main(args)
    main([*args, "--drop-loss-mask"])
    assert np.fromfile(tmp_path / "out/s/train.bin", "<u2").tolist() == IDS[:160]
    with pytest.raises(SystemExit, match="already exists"):
        main(args)
    with pytest.raises(SystemExit, match="local folder"):
        main([*args, "--output", "memory://tokens"])


@pytest.mark.parametrize("settings", [{"packing": "best_fit"}, {"position_ids": True}])
def test_another_eos_gives_other_rows_and_a_resume_names_it(tmp_path, settings):
    path = nanogpt(tmp_path / "a.bin", [1, 2, 10, 3, 4, EOS] * 40)

    def loader(folder, **eos):
        return ready(stage(path, folder, seq_len=8, **settings, **eos)).train_dataloader()

    def rows(batches):
        return [{key: value.tolist() for key, value in batch.items()} for batch in batches]

    usual, other = loader(tmp_path), loader(tmp_path, eos_token="\n")
    assert rows(other) == rows(loader(tmp_path / "fresh", eos_token="\n")) != rows(usual)
    with pytest.raises(ResumeError, match=r"`eos_token`\) was 257 and is 10"):
        other.load_state_dict(usual.state_dict())


def test_another_eos_is_no_change_where_it_decides_nothing(tmp_path):
    for path, settings in (
        (nanogpt(tmp_path / "a.bin", IDS), {}),
        (megatron(tmp_path / "b.bin", DOCUMENTS), {"packing": "best_fit"}),
    ):
        usual, other = (ready(stage(path, tmp_path, **settings, eos_token=each)) for each in (None, "\n"))
        loader = other.train_dataloader()
        loader.load_state_dict(usual.train_dataloader().state_dict())
        assert targets(loader) == targets(usual.train_dataloader())
