"""Import paths of earlier releases. Importing one gives the names of the modules that now do its work."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "loading": [],
    "loading.batches": ["batches.dataset"],
    "loading.cursor": ["trainer.callback", "trainer.position"],
    "loading.fit_loop": ["trainer.internals"],
    "loading.loader": ["batches.loader"],
    "loading.opened": ["batches.opened"],
    "loading.ranks": ["trainer.ranks"],
    "loading.resume": ["batches.identity"],
    "loading.run": ["batches.run"],
    "loading.shutdown": ["trainer.shutdown"],
    "loading.windows": ["batches.windows"],
    **{f"sources.{name}_format": [f"sources.formats.{name}"] for name in ("arrow", "csv", "json", "text")},
    **{
        f"sources.hub_{name}": [f"sources.hub.{name}"]
        for name in ("client", "corpora", "layout", "pieces", "pins")
    },
    **{f"sources.{name}": [f"files.{name}"] for name in ("local", "memo", "remote", "stdin")},
    "sources.streams": ["sources.formats.streams"],
    "sources.token_paths": ["token_files.finding", "sources.kinds"],
    "storage": ["files.memo", "files.names", "files.writing"],
    "store.export": ["token_files.export"],
    "store.mapping": ["files.mapping"],
    "store.scratch": ["files.writing"],
    "store.stream": ["token_files.stream"],
}
_PREFIX = "lm_datamodules."


class _Forwarder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX) or (homes := MOVED.get(name.removeprefix(_PREFIX))) is None:
            return None
        return ModuleSpec(name, self, loader_state=homes, is_package=not homes)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        for home in module.__spec__.loader_state:
            names = vars(import_module(_PREFIX + home))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})


def forward_old_paths() -> None:
    sys.meta_path.insert(0, _Forwarder())
