"""Pack a data set into WebDataset tar shards, which --root reads in place."""

from collections.abc import Sequence
from pathlib import Path

from selfsight.utils.errors import UserError
from selfsight.utils.settings import cli, flags, types
from selfsight.utils.settings.settings import Settings
from selfsight.utils.setup.launch import run_tool


def build_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, "python -m tools.pack --root IMAGES --output SHARDS --short_side 256")
    flags.add_root(parser)
    flags.add_val_root(parser)
    parser.group("data").add(
        "--plugin", type=types.path, action="append", metavar="FILE.py", help="import this file first, for its reader"
    )
    flags.add_output(parser, "a new folder")
    add = parser.group("output").add
    add("--short_side", type=types.positive_count, metavar="N", help="shrink larger images to this short side")
    add("--encoding", choices=["keep", "jpeg", "raw"], default="keep", help="raw needs no decoding, and most space")
    add("--img_dim", type=types.up_to(4096), metavar="N", help="channels, where an array's shape does not tell")
    group = parser.group("large scenes and slides")
    group.add("--tile", type=types.up_to(8192, least=8), metavar="N", help="cut images and targets into N × N tiles")
    group.switch("--skip_empty", help="leave out tiles of one colour, nodata, black or a slide's glass")
    return parser


def pack(settings: Settings) -> None:
    from selfsight.data.packing.pack import PackOptions, write_pack
    from selfsight.data.readers.layouts import open_for_packing
    from selfsight.data.readers.shards import INCOMPLETE
    from selfsight.data.readers.table_options import SeveralColumns, TableOptions

    output, root = Path(flags.required(settings, "output")), Path(flags.required(settings, "root"))
    if not (output / INCOMPLETE).exists():  # an interrupted pack is simply made again
        flags.free_output(settings)
    for source in (Path(path).resolve() for path in (root, settings.val_root) if path):
        if output.resolve().is_relative_to(source) or source.is_relative_to(output.resolve()):
            raise UserError(
                f"--output {output} and the data {source} lie inside each other. Choose a folder elsewhere."
            )
    if settings.skip_empty and not settings.tile:
        raise UserError("--skip_empty leaves out tiles. Add --tile N, or leave it out.")
    table = settings.section(TableOptions, holds="class", forgives=SeveralColumns)
    write_pack(open_for_packing(settings.root, settings.val_root, table), output, settings.section(PackOptions))


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(build_parser(), pack, argv)


if __name__ == "__main__":
    main()
