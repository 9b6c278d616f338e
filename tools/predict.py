"""Run a model over images: features into an .npz file, predictions into a .csv file, masks or depth into a folder."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfsight.utils.errors import UserError
from selfsight.utils.log import log, progress_bar
from selfsight.utils.runs.file_names import MAP_LIST
from selfsight.utils.runs.manifest import Role
from selfsight.utils.settings import cli, flags
from selfsight.utils.settings.settings import Settings
from selfsight.utils.setup.launch import run_tool
from selfsight.utils.spreadsheet import write_csv

if TYPE_CHECKING:
    from selfsight.data.sets.image_set import ImageSet

TOP_CLASSES = 5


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
    import numpy as np

    from selfsight.data.readers.layouts import open_everything
    from selfsight.data.readers.table_options import TableOptions
    from selfsight.utils.cluster.device import DeviceOptions, choose_compute
    from selfsight.utils.cluster.ranks import RankInfo
    from selfsight.utils.setup.inference import TrainedModel
    from selfsight.utils.setup.inputs import load_for_tool

    images = open_everything(
        flags.required(settings, "root"), settings.section(TableOptions, holds="none", forgives=None)
    )
    model = TrainedModel(load_for_tool(settings), settings, choose_compute(settings.section(DeviceOptions), RankInfo()))
    task = model.objective.task
    if (suffix != ".npz" and task.is_dense == (suffix == ".csv")) or (
        suffix not in (".npz", ".csv") and not task.is_dense
    ):
        wanted = "a folder, for masks or depth" if task.is_dense else ".csv, for predictions"
        raise UserError(f"--output {output} must end in .npz, for features, or be {wanted}.")
    if suffix != ".npz":
        model.require_head()
    output.parent.mkdir(parents=True, exist_ok=True)
    results = _with_progress(model.run(images, embeds=suffix == ".npz", workers=settings.num_workers), len(images))
    if task.is_dense and suffix != ".npz":
        with result.writing_folder(Role.TOOL_MAPS) as staging:
            count = write_maps(staging, results, images, len(task.names) if task.kind == "mask" else 0)
    else:
        paths: list[str] = []
        parts = []
        for items, values in results:
            paths += map(images.name, items)
            is_ranked = suffix == ".csv" and task.kind == "class"
            parts.append(values.topk(min(TOP_CLASSES, values.shape[1])) if is_ranked else (values,))
        count, columns = len(paths), [np.concatenate(column) for column in zip(*parts, strict=True)]
        with result.writing_file() as staged:
            if suffix == ".npz":
                with staged.open("wb") as file:
                    np.savez(file, paths=np.array(paths), features=columns[0])
            elif task.kind == "class":
                write_top_classes(staged, paths, task.names, columns[1].tolist(), columns[0].tolist())
            else:
                rows: Any = (
                    [path, *(float(f"{value:.7g}") for value in row)]
                    for path, row in zip(paths, columns[0], strict=True)
                )
                write_csv(staged, ["path", *(f"{name}_predicted" for name in task.names)], rows)
    left_out = f", without {len(images) - count} unreadable" if count < len(images) else ""
    log.info(f"Wrote {count} images to {output}{left_out}")


def _with_progress(results: Iterable[tuple[list[int], Any]], total: int) -> Iterator[tuple[list[int], Any]]:
    with progress_bar(total, "predicting") as bar:
        for items, values in results:
            yield items, values
            bar.update(len(items))


def write_maps(output: Path, results: Iterable[tuple[list[int], Any]], images: "ImageSet", classes: int) -> int:
    """A palette PNG of class indices, or for depth an .npy file in metres, for each image; and a table of them."""

    import numpy as np
    from PIL import Image

    from selfsight.utils.evaluation.report import class_colours

    rows = []
    for (item,), values in results:
        name = f"{item:06d}_{Path(images.name(item)).stem[:100]}.{'png' if classes else 'npy'}"  # stems may repeat
        if classes:
            mask = Image.fromarray(values[0].numpy().astype(np.uint8 if classes <= 256 else np.uint16))
            if classes <= 256:
                mask.putpalette(class_colours(classes).tobytes())
            mask.save(output / name)
        else:
            np.save(output / name, values[0].numpy())
        rows.append((images.name(item), name))
    write_csv(output / MAP_LIST, ("path", "file_predicted"), rows)
    return len(rows)


def write_top_classes(
    output: Path, paths: list[str], names: Sequence[str], labels: list[list[int]], chances: list[list[float]]
) -> None:
    places = range(len(labels[0]))
    header = [f"{word}_{place + 1}" for place in places for word in ("class", "probability")]
    rows = (
        [path, *(cell for place in places for cell in (names[labels[row][place]], round(chances[row][place], 6)))]
        for row, path in enumerate(paths)
    )
    write_csv(output, ["path", *header], rows)


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(build_parser(), predict, argv)


if __name__ == "__main__":
    main()
