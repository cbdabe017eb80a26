import base64
import json
import math
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from lm_datamodules.analysis.report import report
from lm_datamodules.analysis.report.figure import Curve, draw, on_common_grid
from lm_datamodules.analysis.report.runs import load_runs, schedules
from lm_datamodules.analysis.report.tables import Cell, final_rows, format_tokens, matrix_rows, mix_rows
from lm_datamodules.cli.report import main
from lm_datamodules.errors import ConfigError, LMDataError, LMDataWarning
from lm_datamodules.history import History, StageRecord, Validation


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def history(stages=("a", "b"), *, sets=None, offset=0.0, replay=0.25, size=1000, stop=None):
    """Four validations a stage. A set scores 3 before its stage, 1 at its end, then 0.1 more each time."""
    made, ended = History(sets={name: {"text": name, "rows": name} for name in sets or stages}), {}
    for index, stage in enumerate(stages):
        mix = {stage: 1 - replay, stages[0]: replay} if index else {stage: 1.0}
        made.stages.append(record := StageRecord(stage, mix))
        for quarter in (1, 2, 3, 4):
            record.tokens = {name: round(share * size * quarter / 4) for name, share in mix.items()}
            step = 4 * index + quarter
            if quarter == 4:
                ended[stage] = step
            scores = {}
            for name in sets or stages:
                scores[name] = {"bpb": offset + (1.4 - quarter / 10 if name == stage else 3)}
                if name in ended:
                    rise = (step - ended[name]) / 10
                    scores[name] = {"bpb": offset + 1 + rise, "forgetting": 2 * rise}
            made.add(Validation(step, made.tokens, stage, quarter == 4, scores))
            if step == stop:
                return made
    made.finished = True
    return made


def save(folder, made=None, version=0):
    (made or history()).save(Path(folder, "lightning_logs", f"version_{version}"))
    return folder


def labels(*arguments):
    return {group.label: len(group.runs) for group in load_runs(arguments).groups}


def texts(cells):
    return [cell.text for cell in cells]


def panels(*arguments):
    return {axes.get_title() or axes.get_title("left"): axes for axes in draw(load_runs(arguments)).axes}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    @property
    def figure_texts(self):
        svg = ElementTree.fromstring(base64.b64decode(self.links[0].partition(",")[2]))
        return [element.text for element in svg.findall(".//{*}text")]


def test_a_run_is_found_from_its_file_or_any_folder_above_it():
    logs = Path(save("runs/first"), "lightning_logs")
    for argument in ("runs/first", logs, logs / "version_0", logs / "version_0/curriculum.json"):
        assert labels(argument) == {"first": 1}
    history().save(Path("other/logs/csv/version_0"))
    assert labels("other") == {"other": 1}


def test_a_folder_of_runs_gives_them_all_linked_ones_included():
    save("runs/x"), save("runs/deep/y"), save("disk/z")
    Path("runs/z").symlink_to("../disk/z")
    Path("runs/x/circle").symlink_to("..")
    assert labels("runs") == {"x": 1, "y": 1, "z": 1}
    assert labels("seeds=runs") == {"seeds": 3}


def test_the_newest_version_is_taken_by_number_and_the_rest_are_named():
    save("run", history(offset=1), version=2), save("run", history(stop=2), version=9)
    save("run", version=10)
    comparison = load_runs(["run"])
    assert [run.file.parent.name for run in comparison.runs] == ["version_10"]
    assert (
        "version_10, and left out version_2 (a different run), version_9 (same start)" in comparison.notes[0]
    )
    assert list(labels("run/lightning_logs/*")) == ["run/version_10", "run/version_2", "run/version_9"]


def test_folders_of_one_name_are_not_taken_for_seeds():
    assert labels(save("low/seed0"), save("high/seed0")) == {"low/seed0": 1, "high/seed0": 1}


def test_a_run_named_twice_counts_once():
    save("run")
    assert labels("x=run", "x=./run/lightning_logs") == {"x": 1}
    assert labels("run", Path("run").absolute()) == {"run": 1}


def test_labels_and_paths_may_hold_equals_signs_and_globs():
    save("replay=0.1/s0"), save("replay=0.1/s1"), save("odd[1]")
    assert labels("replay=0.1/s0") == {"s0": 1}
    assert labels("r=0.1=replay=0.1/s*") == {"r=0.1": 2}
    assert labels("odd[1]") == {"odd[1]": 1}


def test_missing_runs_are_refused():
    Path("empty").mkdir()
    for runs, message in (([], "at least one"), (["x=gone"], "No run at 'x=gone'"), (["empty"], "holds no")):
        with pytest.raises(ConfigError, match=message):
            report(runs)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1, "sta', "not a run's history"),
        ("[]", "not a run's history"),
        (json.dumps(history().to_dict()).replace("1000", '"many"'), "unexpected value 'many'"),
        ('{"format": 99}', "Upgrade"),
    ],
    ids=["cut", "list", "type", "newer"],
)
def test_a_bad_file_is_named(content, message):
    Path("curriculum.json").write_text(content)
    with pytest.raises(LMDataError, match=rf"^curriculum\.json.*{message}"):
        report(["curriculum.json"])


def test_bad_outputs_are_refused():
    with pytest.raises(ConfigError, match=r"must end in \.html"):
        report([save("run")], "figure.txt")
    Path("file").touch()
    with pytest.raises(LMDataError, match=r"Can't write file/r\.html"):
        report([save("bare", History())], "file/r.html")


def test_seeds_are_tabulated_as_mean_and_sample_deviation():
    comparison = load_runs([f"x={save(f's{n}', history(offset=n / 10))}" for n in range(3)])
    [final] = final_rows(comparison)
    assert final[:3] == ("x", "3", "2k")
    assert texts(final.bpb) == ["1.500 ± 0.100", "1.100 ± 0.100"]
    assert texts(final.forgetting) == ["0.800 ± 0.000"]
    assert [(row.stage, texts(row.cells)) for row in matrix_rows(comparison.groups[0], ["a", "b"])] == [
        ("a", ["1.100 ± 0.100", "3.100 ± 0.100"]),
        ("b", ["1.500 ± 0.100", "1.100 ± 0.100"]),
    ]
    assert comparison.notes == []


def test_the_mix_is_what_was_served():
    made = history()
    made.stages[1].tokens = {"b": 800, "a": 200}
    rows = mix_rows(load_runs([save("run", made)]).groups[0])
    assert [(row.stage, row.source, row.configured.text, row.achieved.text, row.tokens) for row in rows] == [
        ("a", "a", "100.00", "100.00", "1k"),
        ("b", "b", "75.00", "80.00", "800"),
        ("b", "a", "25.00", "20.00", "200"),
    ]


def test_an_unfinished_seed_does_not_skew_final_scores():
    save("done"), save("half", history(stop=6))
    together = load_runs(["x=done", "x=half"])
    assert final_rows(together)[0].runs == "1 of 2"
    assert texts(final_rows(together)[0].bpb) == ["1.400", "1.000"]
    assert texts(matrix_rows(together.groups[0], ["a"])[1].cells) == ["1.400 (n=1)"]
    [note] = together.notes
    assert "unfinished at 1,500 tokens, in stage 'b'" in note

    alone = load_runs(["half"])
    assert final_rows(alone)[0][:3] == ("half (unfinished)", "1", "1.5k")
    assert [row.ended for row in matrix_rows(alone.groups[0], ["a"])] == [True, False]


@pytest.mark.parametrize("other", [{"replay": 0.5}, {"size": 2000}, {"stages": ("b", "a")}, {"stages": "a"}])
def test_unlike_runs_under_one_label_are_pointed_out(other):
    [note] = load_runs([f"x={save('p')}", f"x={save('q', history(**other))}"]).notes
    assert "averaged as seeds, but" in note


def test_a_diverged_seed_is_never_averaged_away():
    assert Cell([1.0, math.nan, 2.0], 3).text == "nan (1 of 3)"
    assert Cell([math.inf], 1).text == "inf"
    assert Cell([3e38], 1).text == "3.00e+38"


def test_token_counts_round_into_the_next_unit():
    assert [format_tokens(counts) for counts in ([0], [999_900], [1500, 2 * 10**9])] == [
        "0",
        "1M",
        "1.5k to 2B",
    ]


def test_seeds_scored_at_different_points_are_interpolated_but_never_extended():
    curves = [([0, 2, 4], [0, 2, math.inf]), ([1, 3], [10, 30]), ([2], [7]), ([], [])]
    tokens, values = on_common_grid([Curve(np.array(x, float), np.array(y, float)) for x, y in curves])
    nan = math.nan
    assert tokens.tolist() == [0, 1, 2, 3, 4]
    expected = [[0, 1, 2, nan, nan], [nan, 10, 20, 30, nan], [nan, nan, 7, nan, nan], [nan] * 5]
    np.testing.assert_array_equal(values, expected)


def test_the_figure_shows_mean_range_and_bands():
    drawn = panels(f"x={save('p')}", f"x={save('q', history(offset=0.2))}")
    assert list(drawn) == ["a: validation", "b: validation", "a: forgetting", "Mix"]
    axes = drawn["a: validation"]
    [mean] = [line for line in axes.lines if len(line.get_xdata()) == 8]
    assert mean.get_xdata().tolist() == list(range(250, 2001, 250))
    assert mean.get_ydata() == pytest.approx([1.4, 1.3, 1.2, 1.1, 1.2, 1.3, 1.4, 1.5])
    outline = axes.collections[0].get_paths()[0].vertices
    assert sorted({y for x, y in outline if x == 2000}) == pytest.approx([1.4, 1.6])
    assert [(text.get_text(), text.get_position()[0]) for text in axes.texts] == [("a", 500), ("b", 1500)]


def test_the_token_axis_uses_the_unit_of_its_end():
    axes = panels(save("run", history(size=750_000)))["a: validation"]
    assert axes.xaxis.get_major_formatter()(1_500_000) == "1.5M"


def test_the_first_drop_does_not_squash_forgetting():
    made = history()
    made.validations[0].sets["a"]["bpb"] = 8
    bottom, top = panels(save("run", made))["a: validation"].get_ylim()
    assert 0.9 < bottom < 1 and 1.4 < top < 1.6


def test_runs_share_bands_only_if_their_boundaries_agree():
    save("full"), save("half", history(stop=6)), save("long", history(size=2000))
    assert len(schedules(load_runs(["half", "full"]).runs)) == 1
    axes = panels("full", "long")["a: validation"]
    assert sorted(text.get_position()[0] for text in axes.texts) == [500, 1000, 1500, 3000]


def test_names_too_long_for_their_bands_get_a_key():
    names = [f"a rather long name {n}" for n in range(5)]
    figure = draw(load_runs([save("run", history(names))]))
    assert [text.get_text() for text in figure.axes[0].texts] == list("12345")
    assert "(5) a rather long name 4" in figure.get_supxlabel()


@pytest.mark.filterwarnings("error")
def test_awkward_runs_make_one_report():
    diverged = history(sets=["a", "only validated"])
    diverged.validations[-2].sets["a"] = {"bpb": math.inf, "forgetting": math.inf}
    diverged.validations[-1].sets["a"] = {"bpb": math.nan, "forgetting": math.nan}
    save("runs/diverged", diverged), save("runs/begun", history(stop=1)), save("runs/bare", History())
    with pytest.warns(LMDataWarning) as warned:
        page = Page(report(["runs", "seeds=runs"]))
    assert all(str(warning.message) in page.text for warning in warned)
    assert "has no validation" in page.text
    assert {"only validated: validation", "NaN or infinite"} <= set(page.figure_texts)


def test_users_text_stays_text(capsys):
    stage, label = "<script>$\\x$\x1b[2J", "_<i>&{{7*7}}$^$\n"
    main([f"{label}={save('run', history((stage, 'b')))}", "--output", "<b>\x07.html"])
    page, printed = Page(Path("<b>\x07.html")), capsys.readouterr().out
    assert not page.tags & {"script", "i"}
    for shown in ("<script>$\\x$\\x1b[2J", "_<i>&{{7*7}}$^$\\n"):
        assert shown in page.text and shown in printed
        assert any(shown in text for text in page.figure_texts)
    assert printed.replace("\n", "").isprintable()


def test_the_page_is_self_contained_and_the_callers_settings_are_untouched():
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        before = matplotlib.rcParams.copy()
        path = report([save("run")], "out/replay0.05.html")
        assert dict.items(matplotlib.rcParams) == dict.items(before)
    assert path == Path("out/replay0.05.html")
    assert Path("out/replay0.05.png").read_bytes().startswith(b"\x89PNG")
    assert [link[:19] for link in Page(path).links] == ["data:image/svg+xml;"]


def test_a_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ConfigError, match="'report' extra"):
        report([save("run")])


def test_the_command_prints_a_summary_without_heavy_imports():
    script = (
        "import sys; from lm_datamodules.cli.report import main\n"
        "assert 'matplotlib' not in sys.modules\n"
        "main(['run'])\n"
        "assert not {'torch', 'lightning', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    save("run")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "Final bits per byte",
        "label  runs  tokens      a      b",
        "run       1      2k  1.400  1.000",
        "",
        "Final forgetting (nats per token)",
        "label      a",
        "run    0.800",
        "",
        "Wrote report.html and report.png",
    ]


def test_final_means_are_drawn_only_when_every_run_has_every_set():
    save("p"), save("q", history(offset=0.5)), save("fewer", history(sets=["a"]))
    axes = panels("p", "q")["All sets: final mean"]
    assert [text.get_text() for text in axes.texts] == ["p", "1.200", "q", "1.700"]
    assert "All sets: final mean" not in panels("p", "fewer")
