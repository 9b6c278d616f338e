"""A sweep of eight learning rates over 30 epochs on a frozen moco_vit_small, without validation on either side."""

import timm
import torch
import torch.nn.functional as F

from selfsight.benchmarks import references
from selfsight.benchmarks.loaders import as_class_folders
from selfsight.benchmarks.measure import MEAN, STD, Bench, Result
from selfsight.data.images.pixels import PixelFormat
from selfsight.data.loading.feature_file import FeatureBatches, FeatureFile
from selfsight.data.loading.loader import BatchMaker, single_pass
from selfsight.data.loading.sampler import Sampler
from selfsight.data.readers.layouts import open_everything
from selfsight.data.views.transforms import CentreView
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.objective import Normalise
from selfsight.models.tasks.classify import Classify
from selfsight.models.tasks.probes import LinearProbe
from selfsight.utils.cluster.distributed import World
from selfsight.utils.optim import OptimizerOptions
from selfsight.utils.optim.schedule import Schedule
from selfsight.utils.training.trainer import Trainer, TrainerOptions

IMAGES, BATCH_SIZE, CLASSES, EPOCHS, HEADS = 128, 64, 1000, 30, 8


def probe(bench: Bench) -> Result:
    """Ours is timed whole. The reference is timed for one epoch of one learning rate, and multiplied by 240."""
    folder, device = as_class_folders(bench, IMAGES), bench.compute.device
    encoder = build_encoder(EncoderSpec("moco_vit_small"))
    model = LinearProbe(
        encoder, Normalise(MEAN, STD), Classify(list(map(str, range(CLASSES)))), heads=HEADS, batch_norm=False
    )
    maker = BatchMaker(open_everything(str(folder)), PixelFormat(), CentreView(size=(224, 224)))
    sampler = Sampler(IMAGES, BATCH_SIZE)
    options = OptimizerOptions("sgd", lr_scales=model.head_lr_scales([2.0**head for head in range(HEADS)]))
    trainer = Trainer(
        model, Schedule(0.01, sampler.steps_per_epoch, EPOCHS), options, TrainerOptions(), World(), bench.compute
    )

    def encode() -> FeatureFile:
        file = FeatureFile(bench.scratch / "features.bin", encoder.num_features)
        with single_pass(maker, range(IMAGES), batch_size=BATCH_SIZE, workers=0, device=device) as results:
            for number, (batch, _) in enumerate(results):
                file.write(number * BATCH_SIZE, model.embed(batch["images"]), batch["items"] % CLASSES)
        return file

    def ours() -> None:
        with FeatureBatches(encode, sampler, device=device).open(range(EPOCHS * sampler.steps_per_epoch)) as stream:
            for step, batch in enumerate(stream):
                trainer.step([batch], step)

    plain = timm.create_model("vit_small_patch16_224", num_heads=12).requires_grad_(False).eval().to(device)
    optimizer = torch.optim.SGD(plain.head.requires_grad_().parameters(), 0.01, 0.9, fused=True)
    loader = references.image_folder_loader(folder, references.crop_transform(0.08), BATCH_SIZE)

    def reference() -> None:
        for images, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(plain(images.to(device)), labels.to(device)).backward()
            optimizer.step()

    return bench.compare(ours, reference, IMAGES * EPOCHS * HEADS, reference_repeats=EPOCHS * HEADS, warm_ups=0)
