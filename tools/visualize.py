"""Draw what an encoder has learnt: a PCA map of each image's patch features, and its nearest neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass

from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs.tool_output import ToolOutput
from selfsight.utils.settings import types
from selfsight.utils.settings.cli import Parser
from selfsight.utils.settings.declaration import flag
from selfsight.utils.settings.sources import Sources
from selfsight.utils.settings.tool_flags import ImageToolSettings, output_flag
from selfsight.utils.setup.launch import run_tool


@dataclass(frozen=True)
class VisualizeSettings(ImageToolSettings):
    title = "output"

    output: str = output_flag("the .png file to write")
    rows: int = flag("number of images to show, evenly spaced over the data set", 8, type=types.up_to(64), metavar="N")
    neighbours: int = flag(
        "number of nearest neighbours to show for each image", 5, type=types.up_to(16, least=0), metavar="N"
    )
    knn_images: int = flag(
        "maximum number of images to search for neighbours", 2000, type=types.positive_count, metavar="N"
    )


def build_parser() -> Parser:
    example = "python -m tools.visualize --pretrained RUN/encoder --root IMAGES --output learnt.png"
    return Parser(__doc__, example, VisualizeSettings)


def visualize(sources: Sources) -> None:
    settings = sources.resolve(VisualizeSettings)
    output = ToolOutput.of(sources).require_png()
    import numpy as np
    import torch

    from selfsight.data.loading.loader import BatchMaker, load_grid
    from selfsight.data.readers.layouts import open_everything
    from selfsight.utils.evaluation.feature_pictures import draw_features
    from selfsight.utils.evaluation.neighbours import nearest_others
    from selfsight.utils.setup.inputs import centre_view, pixel_format, table_options
    from selfsight.utils.setup.trained_model import load_on_device

    images = open_everything(sources.require("root"), table_options(settings.data, "none"))
    images = images.select(images.spread(max(settings.knn_images if settings.neighbours else 0, settings.rows)))
    model = load_on_device(sources)
    model.measure_range(images)
    results = list(model.run(images, embeds=True, workers=settings.workers.count))
    images, features = images.select(np.concatenate([result.items for result in results])), [r.values for r in results]

    queries = torch.from_numpy(images.spread(settings.rows))
    shown = torch.column_stack([queries, nearest_others(torch.cat(features), queries, settings.neighbours)])
    grid = load_grid(
        BatchMaker(images, pixel_format(model.settings.images), centre_view(model.settings.images)), shown.numpy()
    )
    if grid is None:
        raise UserError(f"Some images of {settings.data.root} changed while they were being read. Run this again.")
    output.write_picture(draw_features(model.trained.encoder, model.objective.normalise, grid, len(images)))
    for row in shown.tolist():
        log.info(f"{images.shown_name(row[0])}: {', '.join(map(images.shown_name, row[1:]))}".rstrip(": "))
    log.info(f"Wrote {output.path}")


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(build_parser(), visualize, argv)


if __name__ == "__main__":
    main()
