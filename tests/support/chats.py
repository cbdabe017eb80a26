"""Records in, and the text that is trained on out."""

import json
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

from lm_datamodules import FileSource, LMDataWarning, StageDataModule
from tests.support.tokenizers import CHATML, write_tokenizer

RECORDS = Path(__file__).parents[1] / "fixtures" / "records"


class Trained(NamedTuple):
    """`loss` is None where every token is a target."""

    text: str
    loss: str | None
    warnings: list[str]
    ids: list[int]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def chatml(*turns):
    """`turns` are roles and contents in turn."""
    pairs = zip(turns[::2], turns[1::2], strict=True)
    return "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in pairs)


def stage_of(folder, source, template=CHATML, stage=(), **settings):
    """`source` is a file of `RECORDS`, a path, records or a source. `template` may be such a file."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    if isinstance(source, list):
        (folder / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in source))
        source = folder / "records.jsonl"
    if isinstance(source, str | Path):
        source = FileSource(RECORDS / source, **settings)
    if template and template.endswith(".jinja"):
        template = (RECORDS / template).read_text()
    tokenizer = str(write_tokenizer(folder / "tokenizer", chat_template=template))
    defaults = {"seq_len": 2048, "batch_size": 1, "val_fraction": 0, "drop_last": False}
    return StageDataModule(name="a", source=source, tokenizer=tokenizer, **defaults | dict(stage))


def trained(data):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LMDataWarning)
        data.prepare_data()
        data.setup("fit")
    stream, decode = data.opened.splits["a"]["train"].stream, data.tokenizer.decode
    ids, mask = stream.read(0, stream.tokens), stream.read_mask(0, stream.tokens)
    said = [str(each.message) for each in caught if each.category is LMDataWarning]
    return Trained(decode(ids), None if mask is None else decode(ids[mask == 1]), said, ids.tolist())
