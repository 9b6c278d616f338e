"""The table of supervised tasks."""

from selfsight.models.tasks.classify import Classify
from selfsight.models.tasks.depth import Depth
from selfsight.models.tasks.multilabel import MultiLabel
from selfsight.models.tasks.regress import Regress
from selfsight.models.tasks.segment import Segment
from selfsight.models.tasks.task import Task
from selfsight.utils.errors import UserError

TASKS: dict[str, type[Task]] = {
    "classify": Classify,
    "multilabel": MultiLabel,
    "regress": Regress,
    "segment": Segment,
    "depth": Depth,
}


def find_task(name: str) -> type[Task]:
    if name not in TASKS:
        raise UserError(f"There is no --task {name}. Use one of {', '.join(TASKS)}, or give the --plugin that has it.")
    return TASKS[name]
