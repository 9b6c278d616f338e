"""Pre-train a vision encoder on unlabelled images, from scratch, from weights or from a teacher."""

from collections.abc import Sequence

from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.settings.cli import Parser
from selfsight.utils.settings.script_flags import PretrainSettings
from selfsight.utils.settings.sources import Sources
from selfsight.utils.setup.launch import run_script
from selfsight.utils.setup.plugins import method_options


def build_parser() -> Parser:
    example = "torchrun --nproc_per_node=8 main_pretrain.py --root IMAGES -m vit_b --norm_pix_loss"
    return Parser(__doc__, example, PretrainSettings, name="pretrain", options=method_options)


def pretrain(sources: Sources, stop: StopRequest) -> None:
    # Imported here, since torch takes seconds: --help is instant, and a signal during the import is caught.
    from selfsight import engine_pretrain

    engine_pretrain.pretrain(sources, stop)


def main(argv: Sequence[str] | None = None) -> None:
    run_script(build_parser(), pretrain, argv)


if __name__ == "__main__":
    main()
