"""Draw what an encoder has learnt: a PCA map of each image's patch features, and its nearest neighbours."""

from collections.abc import Sequence

from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.settings import cli, flags, types
from selfsight.utils.settings.settings import Settings
from selfsight.utils.setup.launch import run_tool


def build_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, "python -m tools.visualize --pretrained RUN/encoder --root IMAGES --output learnt.png")
    flags.add_root(parser)
    flags.add_output(parser, "FILE.png")
    add = parser.group("output").add
    add("--rows", type=types.up_to(64), default=8, metavar="N", help="images to show, evenly spaced over the set")
    add("--neighbours", type=types.up_to(16, least=0), default=5, metavar="N", help="for each of them")
    add("--knn_images", type=types.positive_count, default=2000, metavar="N", help="search at most so many images")
    flags.add_inference(parser)
    flags.add_device(parser)
    return parser


def visualize(settings: Settings) -> None:
    output = flags.free_output(settings).require_png()
    import numpy as np
    import torch

    from selfsight.data.loading.loader import BatchMaker, load_grid
    from selfsight.data.readers.layouts import open_everything
    from selfsight.data.readers.table_options import TableOptions
    from selfsight.utils.cluster.device import DeviceOptions, choose_compute
    from selfsight.utils.cluster.ranks import RankInfo
    from selfsight.utils.evaluation.feature_pictures import draw_features
    from selfsight.utils.evaluation.neighbours import nearest_others
    from selfsight.utils.setup.inference import TrainedModel
    from selfsight.utils.setup.inputs import centre_view, load_for_tool, pixel_format

    table = settings.section(TableOptions, holds="none", forgives=None)
    images = open_everything(flags.required(settings, "root"), table)
    images = images.select(images.spread(max(settings.knn_images if settings.neighbours else 0, settings.rows)))
    trained = load_for_tool(settings)
    model = TrainedModel(trained, settings, choose_compute(settings.section(DeviceOptions), RankInfo()))
    readable, features = zip(*model.run(images, embeds=True, workers=settings.num_workers), strict=True)
    images = images.select(np.concatenate(readable))

    queries = torch.from_numpy(images.spread(settings.rows))
    shown = torch.column_stack([queries, nearest_others(torch.cat(features), queries, settings.neighbours)])
    grid = load_grid(BatchMaker(images, pixel_format(settings), centre_view(settings)), shown.numpy())
    if grid is None:
        raise UserError(f"Some images of {settings.root} have changed meanwhile. Run this again.")
    output.write_picture(draw_features(trained.encoder, model.objective.normalise, grid, len(images)))
    for row in shown.tolist():
        log.info(f"{images.shown_name(row[0])}: {', '.join(map(images.shown_name, row[1:]))}".rstrip(": "))
    log.info(f"Wrote {output.path}")


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(build_parser(), visualize, argv)


if __name__ == "__main__":
    main()
