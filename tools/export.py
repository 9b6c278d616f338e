"""Write an encoder, or a classifier if the weights have one, for timm, transformers or ONNX."""

from collections.abc import Sequence
from dataclasses import dataclass

from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs.file_names import EXPORT_FILES
from selfsight.utils.runs.manifest import Role
from selfsight.utils.runs.tool_output import ToolOutput
from selfsight.utils.settings.cli import Parser
from selfsight.utils.settings.declaration import flag, switch
from selfsight.utils.settings.input_flags import (
    ModelSettings,
)
from selfsight.utils.settings.sources import Sources, show
from selfsight.utils.settings.tool_flags import OverwriteFlags, output_flag
from selfsight.utils.setup.launch import run_tool


@dataclass(frozen=True)
class ExportSettings(ModelSettings):
    title = "output"

    output: str = output_flag("the folder to write, or the file with --format onnx")
    format: str = flag("the format to export to", "timm", choices=["timm", "transformers", "onnx"])
    encoder_only: bool = switch("export only the encoder, without the task's head")
    replacing: OverwriteFlags = OverwriteFlags()


def build_parser() -> Parser:
    example = "python -m tools.export --pretrained RUN/checkpoint_best.pth --format onnx --output model.onnx"
    return Parser(__doc__, example, ExportSettings)


def export(sources: Sources) -> None:
    result = ToolOutput.of(sources)
    output = result.path
    result.require_own([output / name for name in EXPORT_FILES])
    from selfsight.data.sets.targets import ClassLabels
    from selfsight.models.encoders.build import has_conv_stem
    from selfsight.models.encoders.post_norm import is_post_norm
    from selfsight.models.tasks.heads import BlocksHead
    from selfsight.models.weights.export import export_checked, ignores_pretrained
    from selfsight.models.weights.transformers_format import processor_must_squash
    from selfsight.utils.setup.trained import load_for_tool

    model, settings = load_for_tool(sources, ExportSettings)
    is_file = settings.format == "onnx"
    if output.exists() and output.is_dir() == is_file:
        raise UserError(
            f"--format {settings.format} writes a {'file' if is_file else 'folder'}, which {output} is not. "
            "Choose another --output."
        )
    if settings.encoder_only:
        model = model.without_head()
    elif model.head and not is_file:
        other = " Or train with --no_closed_form, for timm's own classifier." * isinstance(model.head, BlocksHead)
        raise UserError(f"{settings.format} cannot represent this head. Use --format onnx, or --encoder_only.{other}")
    if settings.format == "transformers" and processor_must_squash(model.io):
        raise UserError(
            "transformers' image processor cannot crop to a size that is not square, as this model does. Give "
            "--crop_mode squash if that suits your images, or use --format timm or onnx."
        )
    with result.writing_file() if is_file else result.writing_folder(Role.TOOL_EXPORT) as staged:
        difference = export_checked(model, settings.format, staged)
    what = f"classifier of {len(model.build_task().names)} classes" if model.has_head else "encoder"
    if model.task and model.build_task().kind != ClassLabels.kind:
        what = f"for --task {model.task['name']}"
    log.info(
        f"Wrote the {model.spec.model} {what} to {output}. Its outputs match the original's to within "
        f"{difference:.1e} (relative)."
    )
    if settings.images.bands:
        log.info(
            f"The model takes the bands {show(settings.images.bands)} of a file, counted from 1. Your code must "
            "select them."
        )
    if settings.images.value_range:
        _explain_range(settings.format, settings.images.value_range)
    if is_file:
        log.info(
            f"The model's input is (batch, {model.spec.img_dim}, {model.spec.img_size[0]}, {model.spec.img_size[1]}): "
            f"values from 0 to 1, minus {list(settings.images.mean)}, divided by {list(settings.images.std)}. "
            "docs/weights.md shows how to resize an image and read the output."
        )
    elif settings.format == "timm" and ignores_pretrained(model.encoder):
        log.warning(
            f"The function that builds {model.spec.model} loads no weights. Load it with "
            f"timm.create_model('local-dir:{output}', checkpoint_path='{output}/model.safetensors')."
        )
    elif settings.format == "timm" and has_conv_stem(model.spec.model):
        log.warning(
            "timm cannot build this convolutional stem by itself. Load it with "
            f"timm.create_model('local-dir:{output}', pretrained=True, embed_layer=ConvStem), taking ConvStem from "
            "selfsight.models.conv_stem, or export it with --format onnx."
        )
    elif settings.format == "timm" and is_post_norm(model.encoder):
        log.info("To load it with timm, first import selfsight.models.encoders.post_norm, which registers its class.")


def _explain_range(library: str, value_range: Sequence[float]) -> None:
    scaled = f"The model takes the values {show(value_range)} of a file as 0 to 1"
    if min(value_range) < 0 or max(value_range) > 255:
        scaled += ", but 0 to 255 of an 8-bit one"
    if library == "timm":
        log.warning(f"{scaled}. timm's transform knows no such range, so scale and clip the images yourself.")
    elif library == "transformers":
        log.warning(f"{scaled}. The image processor scales every image by that range, and does not clip.")
    else:
        log.info(f"{scaled}.")


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(build_parser(), export, argv)


if __name__ == "__main__":
    main()
