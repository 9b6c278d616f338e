"""Run a model over images: features into an .npz file, predictions into a .csv file, masks or depth into a folder."""

from collections.abc import Sequence

from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs.manifest import Role
from selfsight.utils.settings import cli, flags
from selfsight.utils.settings.settings import Settings
from selfsight.utils.setup.launch import run_tool


def build_parser() -> cli.Parser:
    parser = cli.Parser(
        __doc__, "python -m tools.predict --pretrained RUN/checkpoint_best.pth --root IMAGES --output top.csv"
    )
    flags.add_root(parser)
    flags.add_output(
        parser, "FILE.npz for features, FILE.csv for classes, labels or numbers, a folder for masks or depth"
    )
    flags.add_inference(parser)
    flags.add_device(parser)
    return parser


def predict(settings: Settings) -> None:
    result = flags.free_output(settings)
    output, suffix = result.path, result.path.suffix.lower()
    if output.is_dir() and not result.is_empty():
        if not (earlier := result.earlier_files(Role.TOOL_MAPS)):
            raise UserError(
                f"{output} holds no predictions of selfsight's, so --overwrite leaves it. Choose another --output."
            )
        result.require_own(earlier)
    from selfsight.data.readers.layouts import open_everything
    from selfsight.data.readers.table_options import TableOptions
    from selfsight.models.tasks.dense import DenseTask
    from selfsight.utils.cluster.device import DeviceOptions, choose_compute
    from selfsight.utils.cluster.ranks import RankInfo
    from selfsight.utils.evaluation.predictions import write_features, write_maps, write_table
    from selfsight.utils.setup.inference import TrainedModel
    from selfsight.utils.setup.inputs import load_for_tool

    images = open_everything(
        flags.required(settings, "root"), settings.section(TableOptions, holds="none", forgives=None)
    )
    model = TrainedModel(load_for_tool(settings), settings, choose_compute(settings.section(DeviceOptions), RankInfo()))
    task, embeds = model.objective.task, suffix == ".npz"
    if not embeds:
        if isinstance(task, DenseTask) == (suffix == ".csv"):
            wanted = ".csv, for predictions" if suffix != ".csv" else "a folder, for masks or depth"
            raise UserError(f"--output {output} must end in .npz, for features, or be {wanted}.")
        model.require_head()
    output.parent.mkdir(parents=True, exist_ok=True)
    results = model.run(images, embeds=embeds, workers=settings.num_workers)
    if isinstance(task, DenseTask) and not embeds:
        with result.writing_folder(Role.TOOL_MAPS) as staging:
            write_maps(staging, results, images, task)
    else:
        with result.writing_file() as staged:
            write_features(staged, results, images) if embeds else write_table(staged, results, images, task)
    left_out = f", without {model.unreadable} unreadable" if model.unreadable else ""
    log.info(f"Wrote {len(images) - model.unreadable} images to {output}{left_out}")


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(build_parser(), predict, argv)


if __name__ == "__main__":
    main()
