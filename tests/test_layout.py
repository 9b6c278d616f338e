"""Which folder may import which, and how large one may grow. CONTRIBUTING.md explains the layers."""

import ast
import tomllib
from collections import Counter

import pytest
from running import ROOT

# From the bottom up. A file may import from its own layer and from those before it.
LAYERS = [
    "utils",
    "utils.settings",
    "utils.cluster",
    "utils.optim",
    "utils.runs",
    "data",
    "data.images",
    "data.sets",
    "data.readers",
    "data.views",
    "data.loading",
    "data.splits",
    "data.packing",
    "models.conv_stem",
    "models.encoders",
    "models",
    "models.methods",
    "models.tasks",
    "models.weights",
    "utils.training",
    "utils.evaluation",
    "utils.few_labels",
    "utils.setup",
    "utils.supervised",
    "engine_pretrain",
    "engine_finetune",
    "main_pretrain",
    "main_finetune",
    "main_lincls",
    "tools",
]
MOST_MODULES = 22
PRODUCT = [
    *ROOT.glob("engine_*.py"),
    *ROOT.glob("main_*.py"),
    *(path for folder in ("data", "models", "utils", "tools") for path in (ROOT / folder).rglob("*.py")),
]


def layer_of(module):
    return max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len)


def imported_by(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def upward_imports(module, source):
    own = [name.removeprefix("selfsight.") for name in imported_by(source) if name.startswith("selfsight.")]
    return [name for name in own if LAYERS.index(layer_of(name)) > LAYERS.index(layer_of(module))]


def test_no_folder_imports_from_a_later_layer():
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text() for path in PRODUCT}
    assert {module: found for module, source in modules.items() if (found := upward_imports(module, source))} == {}
    assert {layer_of(module) for module in modules} == set(LAYERS)
    assert upward_imports("data.sets.labels", "def late():\n    from selfsight.models import tasks") == ["models.tasks"]


def test_the_root_holds_only_the_scripts_and_engines():
    scripts = {"main_pretrain", "main_finetune", "main_lincls", "engine_pretrain", "engine_finetune"}
    assert {path.stem for path in ROOT.glob("*.py")} == scripts | {"__init__", "selfsight"}


@pytest.mark.parametrize("top", ["data", "models", "utils", "tools", "tests"])
def test_no_folder_is_too_full_to_survey(top):
    sizes = Counter(path.parent for path in (ROOT / top).rglob("*.py") if path.stem != "__init__")
    assert max(sizes.values()) <= MOST_MODULES, sizes.most_common(1)


def test_every_folder_and_tool_is_installed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    folders = {".".join(("selfsight", *path.parent.relative_to(ROOT).parts)) for path in PRODUCT}
    assert folders <= set(project["tool"]["setuptools"]["packages"])
    tools = {f"selfsight.tools.{path.stem}:main" for path in (ROOT / "tools").glob("[!_]*.py")}
    assert tools <= set(project["project"]["scripts"].values())
