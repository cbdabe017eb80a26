"""Token files written by hand from each format's specification, independently of the exporter."""

import struct
from itertools import accumulate, chain

import numpy as np

from lm_datamodules.sources.tokens import TokenFileSource
from lm_datamodules.token_files.stream import TokenStream

EOS = 257
VOCAB_SIZE = 258
DOCUMENTS = [[1, 2, 3, EOS], [4, EOS], [5, 6, 7, 8, EOS]]
IDS = list(chain(*DOCUMENTS))
ENDS = [4, 6, 11]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def raw(values, dtype="<u2"):
    return np.array(values, dtype).tobytes()


def nanogpt(path, ids=IDS, dtype="<u2"):
    return write(path, raw(ids, dtype))


def llmc(path, ids=IDS, dtype="<u2"):
    magic, version = (20240520, 1) if dtype == "<u2" else (20240801, 7)
    return write(path, raw([magic, version, len(ids)] + [0] * 253, "<i4") + raw(ids, dtype))


def megatron(path, sequences=DOCUMENTS, dtype="<u2", bounds=None):
    code = {"u1": 1, "i1": 2, "<i2": 3, "<i4": 4, "<i8": 5, "<f4": 7, "<u2": 8}[dtype]
    bounds = range(len(sequences) + 1) if bounds is None else bounds
    lengths = [len(sequence) for sequence in sequences]
    offsets = [start * np.dtype(dtype).itemsize for start in accumulate(lengths, initial=0)][:-1]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(bounds))
    write(path.with_suffix(".idx"), header + raw(lengths, "<i4") + raw(offsets, "<i8") + raw(bounds, "<i8"))
    return write(path, raw(list(chain(*sequences)), dtype))


def datatrove(path, documents=DOCUMENTS, dtype="<u2", loss=None, index=True, metadata=True, name="bytes"):
    ids = list(chain(*documents))
    if index:
        write(path.with_suffix(".ds.index"), raw(list(accumulate(map(len, documents))), "<u8"))
    if metadata:
        write(
            path.with_suffix(".ds.metadata"), f"{name}|{np.dtype(dtype).itemsize}\n{len(ids)}\n1 T".encode()
        )
    if loss is not None:
        write(path.with_suffix(".ds.loss"), bytes(loss))
    return write(path, raw(ids, dtype))


def attached(path, cache, **settings):
    source = TokenFileSource(path, **settings)
    source.attach(cache)
    return source


def stream_of(source, vocab_size=VOCAB_SIZE, eos_id=EOS):
    return TokenStream(source.token_files(vocab_size), eos_id)


def ids_of(stream):
    return stream.read(0, stream.tokens).tolist()


def ends_of(stream):
    return stream.document_ends(0, stream.tokens).tolist()
