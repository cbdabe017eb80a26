"""Reads a source the way the store does, and gives back plain values."""

import cProfile
import pickle

from lm_datamodules.documents import Document, LongText


def items(source, *, pickled=True):
    """Every Document and Skipped, with long texts joined."""
    found = []
    for reader in source.readers():
        for item in (pickle.loads(pickle.dumps(reader)) if pickled else reader)():
            if isinstance(item, Document) and isinstance(item.content, LongText):
                item = item._replace(content="".join(item.content.blocks()))
            found.append(item)
    return found


def calls_made(function):
    """How many calls `function` makes in this thread, to Python or C: its cost, on any machine."""
    profile = cProfile.Profile()
    profile.runcall(function)
    return sum(entry.callcount for entry in profile.getstats())


def texts(source, **options):
    return [item.content for item in items(source, **options) if isinstance(item, Document)]


def skipped(source):
    return [item.reason for item in items(source) if not isinstance(item, Document)]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path
