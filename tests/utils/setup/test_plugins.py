"""A plugin sees one selfsight, and its own neighbours, in a bare clone too."""

import sys

import pytest
from running import ROOT, finish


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
