"""A plugin sees one selfsight, and its own neighbours, in a bare clone too."""

import sys

import pytest
from running import ROOT, finish, refused, run

from selfsight import main_pretrain
from selfsight.models.methods import METHODS


def importing(plugin):
    """Imports the plugin from the bare clone, without torch."""
    code = f"from selfsight.utils.setup.plugins import import_plugin; import_plugin({str(plugin)!r})"
    return [sys.executable, "-c", code]


@pytest.mark.parametrize("neighbour", ["utils.py", "data/__init__.py", "models/own.py"])
def test_a_neighbour_may_have_the_name_of_one_of_our_folders(neighbour, tmp_path):
    (tmp_path / neighbour).parent.mkdir(exist_ok=True)
    (tmp_path / neighbour).write_text("OWNER = 'the user'")
    module = neighbour.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    (tmp_path / "mine.py").write_text(f"from {module} import OWNER\nimport selfsight.utils.log\nprint(OWNER)")
    assert finish(importing(tmp_path / "mine.py"), cwd=ROOT) == "the user\n"


def test_an_import_without_selfsight_names_the_cure(tmp_path):
    (tmp_path / "old.py").write_text("from models.methods import METHODS")
    assert "import it from selfsight.models" in finish(importing(tmp_path / "old.py"), cwd=ROOT, succeeds=False)


@pytest.mark.parametrize("folder", ["data", "models", "utils"])
def test_a_folder_cannot_be_imported_as_a_second_copy(folder):
    printed = finish([sys.executable, "-c", f"import {folder}"], cwd=ROOT, succeeds=False)
    assert f"Import this package as selfsight.{folder}" in printed


METHOD = """
from dataclasses import dataclass
from selfsight.models.methods import METHODS
from selfsight.models.objective import Method, MethodOptions
from selfsight.utils.settings.declaration import flag

@dataclass(frozen=True)
class Own(MethodOptions):
    noise: float = flag("as 10% of the range", 0.1)
    steps: int | None = flag("of it")
    use_l1: bool = flag("in place of L2", True)

class Mine(Method):
    Options = Own

    def __init__(self, encoder, spec, normalise, options): ...

METHODS["mine"] = Mine
"""


@pytest.fixture
def plugin(tmp_path):
    yield tmp_path / "mine.py"
    METHODS.pop("mine", None)


def test_a_flag_gets_its_type_from_its_annotation_and_keeps_its_help(plugin):
    plugin.write_text(METHOD)
    assert "as 10% of the range (default: 0.1)" in run("pretrain", f"--plugin {plugin} --help")
    sources = main_pretrain.build_parser().parse(["--noise", "1", "--steps", "2", "--no_use_l1"])
    assert repr([sources[name] for name in ("noise", "steps", "use_l1")]) == "[1.0, 2, False]"
    METHODS.pop("mine")
    assert "add --plugin FILE.py" in refused("pretrain", "--method mine --noise 1")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("@dataclass(frozen=True)", "", "Own needs @dataclass"),
        ('flag("of it")', "3", "Own.steps names no flag"),
        ("noise:", "seed:", "declares --seed, which exists"),
        (", options)", ")", "fourth argument"),
        ("Options = Own", "rate_factor = 2", "Mine.rate_factor has no effect"),
        ("models.objective", "models.task_regress", "CHANGELOG.md lists what has moved"),
        ("class Mine(Method):", "class Mine(Method)", "line 13: expected ':'"),
    ],
)
def test_a_mistake_in_a_plugin_gets_one_message(old, new, words, plugin):
    plugin.write_text(METHOD.replace(old, new))
    assert words in refused("pretrain", f"--plugin {plugin} --method mine")
