"""Loads starting weights for fine-tuning, with their head if training can go on from it."""

from dataclasses import replace

from selfsight.models.encoders.build import Encoder, EncoderSpec
from selfsight.models.tasks.heads import BlocksHead, MapHead
from selfsight.models.tasks.task import Task
from selfsight.models.weights.loading import load_encoder
from selfsight.models.weights.tensor_names import State, under
from selfsight.models.weights.weights import Weights, classifier_prefixes
from selfsight.utils.log import log


def load_for_task(
    weights: Weights, encoder: Encoder, spec: EncoderSpec, head: MapHead | None, task: Task, task_name: str
) -> None:
    """Without `head`, the classifier is within the encoder."""
    has_head = bool(weights.head_name or weights.head_size(spec.model))
    obstacle = _obstacle(weights, head, task, task_name) if has_head else None
    is_kept = has_head and not obstacle
    if is_kept and not head:
        weights = replace(weights, encoder=_adopted(weights.encoder, classifier_prefixes(spec.model), weights, task))
    report = load_encoder(encoder, spec, weights, keep_head=is_kept)
    if is_kept and head:
        head.load_state_dict(_adopted(under(weights.method_state, "head."), (f"{head.last_layer}.",), weights, task))
        report.loaded += weights.method_state
        report.dropped = [name for name in report.dropped if name not in weights.method_state]
    report.print(weights)
    if has_head:
        log.info(f"  The stored head is not kept: {obstacle}." if obstacle else "  The stored head is kept.")


def _obstacle(weights: Weights, head: MapHead | None, task: Task, task_name: str) -> str | None:
    """Heads of one kind on one encoder differ in shape only by their outputs."""
    if isinstance(head, BlocksHead):
        return "the closed-form head is fitted afresh to these labels"
    if weights.task_name != task_name:
        return f"it is for --task {weights.task_name}"
    if not task.reuses_head:
        return "its outputs may be in other units than these targets"
    if weights.head_name != task.fine_tuning_head:
        return f"its kind is {weights.head_name or 'linear'}, and this run's is {task.fine_tuning_head or 'linear'}"
    if weights.classes is None:
        return "it does not name its outputs"
    if lacking := [name for name in task.names if name not in weights.classes]:
        return f"it has no output {lacking[0]!r}"
    if len(weights.classes) != len(task.names):
        return f"it has {len(weights.classes)} outputs, and the data {len(task.names)}"
    return None


def _adopted(state: State, last_layers: tuple[str, ...], weights: Weights, task: Task) -> State:
    """With the last layer as `task` would have trained it: in its order and units, and not yet calibrated."""
    stored = weights.task["state"] if weights.task else {}
    row_of = {name: row for row, name in enumerate(weights.classes or ())}
    rows, state = [row_of[name] for name in task.names], dict(state)
    for name in [name for name in state if name.startswith(last_layers)]:
        state[name] = state[name][rows] * stored.get("temperature", 1)
        if name.endswith(".bias"):
            state[name] += task.offset_from(stored)
    return state
