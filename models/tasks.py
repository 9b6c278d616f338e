"""The table of supervised tasks."""

from .errors import ModelError
from .task import Task
from .task_classify import Classify
from .task_depth import Depth
from .task_multilabel import MultiLabel
from .task_regress import Regress
from .task_segment import Segment

TASKS: dict[str, type[Task]] = {
    "classify": Classify,
    "multilabel": MultiLabel,
    "regress": Regress,
    "segment": Segment,
    "depth": Depth,
}


def find_task(name: str) -> type[Task]:
    if name not in TASKS:
        raise ModelError(f"There is no --task {name}. Use one of {', '.join(TASKS)}, or give the --plugin that has it.")
    return TASKS[name]
