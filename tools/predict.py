"""Run a model over images: features into an .npz file, predictions into a .csv file, masks or depth into a folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs.manifest import Role
from selfsight.utils.runs.tool_output import ToolOutput
from selfsight.utils.settings.cli import Parser
from selfsight.utils.settings.sources import Sources
from selfsight.utils.settings.tool_flags import ImageToolSettings, output_flag
from selfsight.utils.setup.launch import run_tool


@dataclass(frozen=True)
class PredictSettings(ImageToolSettings):
    output: str = output_flag(
        "what to write: FILE.npz for features, FILE.csv for classes, labels or numbers, or a folder for masks or "
        "depth maps"
    )


def build_parser() -> Parser:
    example = "python -m tools.predict --pretrained RUN/checkpoint_best.pth --root IMAGES --output top.csv"
    return Parser(__doc__, example, PredictSettings)


def predict(sources: Sources) -> None:
    settings = sources.resolve(PredictSettings)
    result = ToolOutput.of(sources)
    output, suffix = result.path, result.path.suffix.lower()
    if output.is_dir() and not result.is_empty():
        if not (earlier := result.earlier_files(Role.TOOL_MAPS)):
            raise UserError(
                f"{output} holds no predictions of selfsight's, so --overwrite leaves it. Choose another --output."
            )
        result.require_own(earlier)
    from selfsight.data.readers.layouts import open_everything
    from selfsight.data.sets.class_lists import write_class_list
    from selfsight.data.sets.mask_rule import predicted_palette
    from selfsight.models.tasks.dense import DenseTask
    from selfsight.models.tasks.segment import Segment
    from selfsight.utils.evaluation.predictions import write_features, write_maps, write_table
    from selfsight.utils.setup.inputs import table_options
    from selfsight.utils.setup.trained_model import load_on_device

    images = open_everything(sources.require("root"), table_options(settings.data, "none"))
    model = load_on_device(sources)
    task, embeds = model.objective.task, suffix == ".npz"
    if not embeds:
        if isinstance(task, DenseTask) == (suffix == ".csv"):
            wanted = ".csv, for predictions" if suffix != ".csv" else "a folder, for masks or depth"
            raise UserError(f"--output {output} must end in .npz, for features, or be {wanted}.")
        model.require_head()
    output.parent.mkdir(parents=True, exist_ok=True)
    results = model.run(images, embeds=embeds, workers=settings.workers.count)
    if isinstance(task, DenseTask) and not embeds:
        with result.writing_folder(Role.TOOL_MAPS) as staging:
            write_maps(staging, results, images, task)
            if isinstance(task, Segment):
                write_class_list(staging, task.names, predicted_palette(task.names, task.state))
                values = ", ".join(f"{value} = {name}" for value, name in enumerate(task.names))
                log.info(f"The masks' values, as in classes.txt: {values}")
    else:
        write = write_features if embeds else partial(write_table, task=task)
        with result.writing_file() as staged:
            write(staged, results, images)
    left_out = f", without {model.unreadable} unreadable" if model.unreadable else ""
    log.info(f"Wrote {len(images) - model.unreadable} images to {output}{left_out}")


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(build_parser(), predict, argv)


if __name__ == "__main__":
    main()
