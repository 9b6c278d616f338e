"""From weights to the model that they hold, ready to evaluate or to export."""

from dataclasses import replace
from typing import TypeVar

from selfsight.data.splits.trained_on import TrainedOn
from selfsight.models.encoders.build import build_encoder
from selfsight.models.tasks.heads import build_head
from selfsight.models.weights.export import Trained
from selfsight.models.weights.loading import load_encoder
from selfsight.models.weights.tensor_names import under
from selfsight.models.weights.weights import Weights
from selfsight.utils.errors import UserError
from selfsight.utils.settings.input_flags import ModelSettings
from selfsight.utils.settings.sources import Sources, naming_origins
from selfsight.utils.setup.inputs import encoder_spec, pooling, preparation, read_weights
from selfsight.utils.setup.rules.inputs import with_final_input, with_input_of_weights, with_model, with_pool

ToolSettings = TypeVar("ToolSettings", bound=ModelSettings)


def load_trained(settings: ModelSettings, weights: Weights, *, pool: str | None, is_quiet: bool = False) -> Trained:
    """The model that the weights hold, with its classifier if they have one, ready to evaluate."""
    spec = encoder_spec(settings, pool=pool, num_classes=weights.head_size(settings.encoder.model))
    encoder = build_encoder(spec).eval()
    report = load_encoder(encoder, spec, weights)
    if spec.num_classes and report.fresh:
        raise UserError(f"The classifier in {weights.source} was not trained with {report.fresh[0]}. Leave out --pool.")
    head = None
    if weights.task and weights.task["head"]:
        head = build_head(weights.task["head"], encoder, spec, len(weights.classes or ())).eval()
        head.load_state_dict(under(weights.method_state, "head."))
        report.dropped = [name for name in report.dropped if name not in weights.method_state]
    if not is_quiet:
        report.print(weights)
    trained = Trained(
        encoder, spec, preparation(settings.images), weights.classes, weights.held_out_of, weights.task, head
    )
    trained_on = weights.trained_on and TrainedOn.unpack(weights.trained_on).for_export().pack()
    return replace(trained, trained_on=trained_on, familiarity=weights.familiarity)


def load_for_tool(sources: Sources, kind: type[ToolSettings]) -> tuple[Trained, ToolSettings]:
    """The model of --pretrained, and the tool's settings with all that those weights say."""
    if not sources["pretrained"]:
        raise UserError("--pretrained is needed: a checkpoint, an exported folder or hf-hub:OWNER/NAME.")
    with naming_origins(lambda: sources):
        weights = read_weights(sources["pretrained"])
        sources = with_input_of_weights(with_model(sources, weights), weights, has_recipe=False)
        sources = with_final_input(sources)
        settings = sources.resolve(kind)
        if "pool" not in sources or sources["pool"] is None:
            return load_trained(settings, weights, pool=weights.pool), settings
        pool = pooling(with_pool(sources, weights)["pool"], weights, average="norm_avg")
        if weights.pool == "avg" != pool:
            raise UserError(
                f"{weights.source} was trained with average pooling, and its final norm fits no other. Leave out "
                "--pool."
            )
        trained = load_trained(settings, weights, pool=pool)
    return replace(trained, pools_as_trained=pool == (weights.pool or "token") or trained.head is not None), settings
