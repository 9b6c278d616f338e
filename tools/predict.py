"""Run a model over images: features into an .npz file, or the likeliest classes into a .csv file."""

from collections.abc import Sequence
from pathlib import Path

from utils import cli, flags
from utils.atomic import atomic_file
from utils.errors import JobError
from utils.launch import run_tool
from utils.log import log, progress_bar
from utils.settings import Settings
from utils.spreadsheet import write_csv

TOP_CLASSES = 5


def build_parser() -> cli.Parser:
    parser = cli.Parser(
        __doc__, "python -m tools.predict --pretrained RUN/checkpoint_best.pth --root IMAGES --output top.csv"
    )
    flags.add_root(parser)
    flags.add_output(parser, "FILE.npz for paths and features, FILE.csv for classes and probabilities")
    flags.add_encoder(parser)
    flags.add_evaluation_view(parser)
    flags.add_device(parser)
    parser.group("hardware").add(
        "--batch_size", type=cli.positive_count, default=64, metavar="N", help="images at a time"
    )
    return parser


def predict(settings: Settings) -> None:
    output = flags.free_output(settings)
    if output.suffix.lower() not in (".csv", ".npz"):
        raise JobError(f"--output {output} must end in .npz, for features, or in .csv, for classes.")
    import numpy as np
    import torch

    from data.inspection import inspect_images
    from data.layouts import open_everything
    from data.loader import BatchMaker, single_pass
    from engine_inputs import centre_view, load_for_tool, pixel_format
    from engine_passes import NOT_FINITE
    from models.classifiers import Classifier
    from models.objective import Normalise
    from utils.device import DeviceOptions, choose_compute
    from utils.ranks import Place

    images = open_everything(flags.required(settings, "root"))
    trained, classifies = load_for_tool(settings), output.suffix.lower() == ".csv"
    if classifies and not trained.spec.num_classes:
        raise JobError(
            f"{settings.pretrained} has no classifier. Fine-tune or probe it, or write features to an .npz file."
        )
    inspect_images(images, pixel_format(settings))
    compute = choose_compute(settings.section(DeviceOptions), Place())
    model = Classifier(trained.encoder, Normalise(settings.mean, settings.std)).to(compute.device).eval()

    paths: list[str] = []
    results: list[tuple[torch.Tensor, ...]] = []
    maker = BatchMaker(images, pixel_format(settings), centre_view(settings))
    options = {"batch_size": settings.batch_size, "workers": settings.num_workers, "device": compute.device}
    with single_pass(maker, range(len(images)), **options) as batches, progress_bar(len(images), "predicting") as bar:
        for batch, unreadable in batches:
            for name, reason in unreadable.items():
                log.warning(f"Unreadable image, left out: {name}: {reason}")
            if batch:
                paths += map(images.name, batch["items"].tolist())
                with torch.no_grad(), compute.autocast():
                    if classifies:
                        top = model.logits(batch)[:, 0].softmax(1).topk(min(TOP_CLASSES, trained.spec.num_classes))
                        results.append((top.indices.cpu(), top.values.cpu()))
                    else:
                        results.append((model.embed(batch["images"]).to("cpu", torch.float32, copy=True),))
                bar.update(len(batch["items"]))

    if not all(part[-1].isfinite().all() for part in results):
        raise JobError(NOT_FINITE)
    columns = [torch.cat(parts).numpy() for parts in zip(*results, strict=True)]
    output.parent.mkdir(parents=True, exist_ok=True)
    if classifies:
        names = trained.classes or [str(number) for number in range(trained.spec.num_classes)]
        write_top_classes(output, paths, names, columns[0].tolist(), columns[1].tolist())
    else:
        with atomic_file(output) as partial, partial.open("wb") as file:
            np.savez(file, paths=np.array(paths), features=columns[0])
    left_out = f", without {len(images) - len(paths)} unreadable" if len(paths) < len(images) else ""
    log.info(f"Wrote {len(paths)} images to {output}{left_out}")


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
