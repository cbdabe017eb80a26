"""Reads a source the way the store does, and gives back plain values."""

import pickle
import sys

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


def lines_run(function):
    """How many lines of Python `function` runs in this thread: its cost, on any machine."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


def texts(source, **options):
    return [item.content for item in items(source, **options) if isinstance(item, Document)]


def skipped(source):
    return [item.reason for item in items(source) if not isinstance(item, Document)]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path
