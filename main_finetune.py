"""Fine-tune an encoder for classes, labels, numbers, masks or depth, or evaluate the result."""

from collections.abc import Sequence

from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.settings.cli import Parser
from selfsight.utils.settings.script_flags import FinetuneSettings
from selfsight.utils.settings.sources import Sources
from selfsight.utils.setup.launch import run_script
from selfsight.utils.setup.plugins import task_options


def build_parser() -> Parser:
    example = "torchrun --nproc_per_node=8 main_finetune.py --root IMAGES --pretrained RUN/encoder"
    return Parser(__doc__, example, FinetuneSettings, name="finetune", options=task_options)


def finetune(sources: Sources, stop: StopRequest) -> None:
    # Imported here, since torch takes seconds: --help is instant, and a signal during the import is caught.
    from selfsight import engine_finetune

    engine_finetune.finetune(sources, stop)


def main(argv: Sequence[str] | None = None) -> None:
    run_script(build_parser(), finetune, argv)


if __name__ == "__main__":
    main()
