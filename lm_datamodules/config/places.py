"""Where a value stands: its file and line or its option, its stage or corpus, and its key."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import yaml
from jsonargparse import Namespace, get_loader

from lm_datamodules.errors import ConfigError
from lm_datamodules.terminal import one_line

_NAMED_LISTS = {"stages": "Stage", "corpora": "Corpus"}


@dataclass(frozen=True)
class ConfigPlace:
    """One value's place. Its errors start with it.

    Attributes:
        origin: A file or an option.
        document: The file's YAML, which knows its lines.
        keys: The way to the value in `document`, as it is written there.
        slot: The way to it in the whole config, which is the same however it is written.
        label: Its stage or corpus, such as "Stage 'a'".
        name: Its key from there, or from the top, such as "source.max_docs".
    """

    origin: str = ""
    document: yaml.Node | None = None
    keys: tuple[Any, ...] = ()
    slot: tuple[Any, ...] = ()
    label: str = ""
    name: str = ""

    @property
    def folder(self) -> Path:
        """Where the parser looks for a config that is named here."""
        return Path() if self.document is None else Path(self.origin).parent

    def child(self, key: str, written: Any = None) -> Self:
        name = f"{self.name}.{key:.80}".removeprefix(".")
        keys = (*self.keys, key if written is None else written)
        return replace(self, keys=keys, slot=(*self.slot, key), name=name)

    def through(self, key: str) -> Self:
        """A step that only the file shows, such as `init_args`."""
        return replace(self, keys=(*self.keys, key))

    def item(self, number: int, value: Any = None, written: int = 0, earlier: Self | None = None) -> Self:
        inner = replace(self, keys=(*self.keys, written), slot=(*self.slot, number))
        if self.name.removeprefix("data.") not in _NAMED_LISTS or not isinstance(value, dict):
            return replace(inner, name=f"{self.name}[{number}]")
        settings = value.get("init_args", value)
        name = settings.get("name") if isinstance(settings, dict) else None
        kind = _NAMED_LISTS[self.slot[-1]]
        label = f"{kind} '{name!s:.80}'" if name else (earlier and earlier.label) or f"{kind} {number + 1}"
        return replace(inner, label=label, name="")

    def error(self, problem: str) -> ConfigError:
        line = self._line()
        parts = (f"{self.origin}, line {line}" if line else self.origin, self.label, problem)
        return ConfigError(one_line(": ".join(filter(None, parts))))

    def _line(self) -> int | None:
        """Of the key, or of the nearest one above it that the file spells out."""
        node = self.document
        line = None
        for key in self.keys:
            steps: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
            if isinstance(node, yaml.SequenceNode):
                steps = {str(number): (item, item) for number, item in enumerate(node.value)}
            elif isinstance(node, yaml.MappingNode):
                steps = {str(name.value): (name, value) for name, value in node.value}
            if str(key) in steps:
                start, node = steps[str(key)]
                line = start.start_mark.line + 1
        return line


def as_plain(value: Any) -> Any:
    """A parsed config as a file would hold it."""
    if isinstance(value, Namespace):
        value = value.as_dict()
    if isinstance(value, dict):
        return {key: as_plain(item) for key, item in value.items()}
    return [as_plain(item) for item in value] if isinstance(value, list) else value


def read_config(path: Path, named_at: ConfigPlace) -> tuple[Any, ConfigPlace]:
    """A file's content, and the place of its top."""
    place = replace(named_at, origin=str(path), document=None, keys=())
    try:
        text = path.read_text()
        document = yaml.compose(text, yaml.SafeLoader)
        return get_loader("yaml")(text), replace(place, document=document)
    except OSError as error:
        raise place.error(f"it can't be read: {error.strerror}.") from None
    except (UnicodeDecodeError, yaml.reader.ReaderError) as error:
        if isinstance(error, UnicodeDecodeError) and error.encoding != "utf-8":
            raise place.error(f"it isn't {error.encoding}, as this locale is. Set PYTHONUTF8=1.") from None
        raise place.error("it isn't plain UTF-8 text. Save it as that.") from None
    except yaml.MarkedYAMLError as error:
        problem = f"this isn't valid YAML: {error.problem}"
        if error.context and error.context_mark:
            problem += f", {error.context} that starts on line {error.context_mark.line + 1}"
        advice = ""
        if "'\\t'" in problem:
            advice = " Indent with spaces, not tabs."
        elif "alias" in problem:
            advice = " Put a value that starts with * in quotes."
        elif "\xa0" in text:
            number = text.count("\n", 0, text.index("\xa0")) + 1
            advice = f" Line {number} has a no-break space."
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise replace(place, origin=f"{path}{line}").error(f"{problem}.{advice}") from None
    except yaml.YAMLError as error:
        raise place.error(str(error)) from None
