"""Writes an encoder or a classifier for timm, transformers or ONNX, and reads each back to check it."""

import contextlib
import hashlib
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from selfsight.models.conv_stem import ConvStem
from selfsight.models.encoders.build import Encoder, EncoderSpec, features, has_conv_stem, timm_arguments, timm_config
from selfsight.models.encoders.lora import merge_adapters
from selfsight.models.encoders.vit import can_mask_patches, has_linear_patches
from selfsight.models.objective import Normalise
from selfsight.models.tasks import find_task
from selfsight.models.tasks.classify import Classify
from selfsight.models.tasks.heads import MapHead
from selfsight.models.tasks.supervised import Classifier, HeadedModel, Supervised
from selfsight.models.tasks.task import Task
from selfsight.models.weights.model_io import DEFAULT_CROP_PCT, ModelIO
from selfsight.models.weights.transformers_format import describe_processor, dinov2_for_transformers, to_transformers
from selfsight.utils.errors import UserError
from selfsight.utils.runs.checkpoint import Familiarity, TaskRecord
from selfsight.utils.settings.declaration import fill

TOLERANCE = 1e-3  # of the output's largest magnitude


@dataclass(frozen=True)
class Preparation:
    """How images must be prepared for a model. It travels with every export."""

    mean: Sequence[float]
    std: Sequence[float]
    value_range: Sequence[float] | None = None
    crop_pct: float = DEFAULT_CROP_PCT
    interpolation: str = "bicubic"
    crop_mode: str = "center"
    bands: Sequence[int] | None = None
    decoding: str = "strict"


@dataclass(frozen=True)
class Trained:
    encoder: Encoder
    spec: EncoderSpec
    preparation: Preparation
    classes: Sequence[str] | None = None
    held_out_of: str | None = None
    task: TaskRecord | None = None  # None for plain classification
    head: MapHead | None = None  # if it lies outside the encoder
    pools_as_trained: bool = True  # else its classifier's outputs mean nothing
    trained_on: str | None = None
    familiarity: Familiarity | None = None

    @property
    def has_head(self) -> bool:
        return bool(self.spec.num_classes or self.head)

    def without_head(self) -> "Trained":
        if self.spec.num_classes:
            self.encoder.reset_classifier(0)
        return replace(
            self, spec=replace(self.spec, num_classes=0), head=None, task=None, classes=None, familiarity=None
        )

    def build_task(self) -> Task:
        names = self.classes or [str(number) for number in range(self.spec.num_classes)]
        if self.task is None:
            return Classify(names)
        kind = find_task(self.task["name"])
        return kind(names, self.task["state"], fill(kind.Options, self.task["flags"]))

    def objective(self) -> Supervised:
        """In eval mode. It takes a loader's batches."""
        normalise, task = Normalise(self.preparation.mean, self.preparation.std), self.build_task()
        if self.head is None:
            return Classifier(self.encoder, normalise, task).eval()
        return HeadedModel(self.encoder.eval(), normalise, task, head=self.head, spec=self.spec).eval()

    @property
    def io(self) -> ModelIO:
        outputs: dict[str, Any] = {"classes": self.classes, "held_out_of": self.held_out_of, "task": self.task}
        outputs |= {"trained_on": self.trained_on, "familiarity": self.familiarity}
        return ModelIO.of(asdict(self.spec) | asdict(self.preparation) | outputs)

    def description(self) -> dict[str, Any]:
        """What every export says about itself. Each format has a place of its own for the class names."""
        described = asdict(self.io) | {"num_classes": self.spec.num_classes}
        del described["classes"]
        return described


def _pretrained_cfg(model: Trained) -> dict[str, Any]:
    preparation = asdict(model.preparation)
    del preparation["value_range"], preparation["bands"], preparation["decoding"]  # timm has no place for these
    return {
        "input_size": [model.spec.img_dim, *model.spec.img_size],
        "fixed_input_size": "img_size" in timm_arguments(model.spec)[1],
        "num_classes": model.spec.num_classes,
        "first_conv": timm_config(model.spec.model).first_conv,
        "classifier": timm_config(model.spec.model).classifier,
        **preparation,
    }


def write_timm(model: Trained, folder: Path, **notes: Any) -> None:
    architecture, arguments = timm_arguments(model.spec)
    config = {
        "architecture": architecture,
        "num_classes": model.spec.num_classes,
        "num_features": model.encoder.num_features,
        "model_args": arguments,
        "pretrained_cfg": _pretrained_cfg(model),
        **({"label_names": list(model.classes)} if model.classes else {}),
        "selfsight": model.description(),
        **notes,
    }
    _write_files(folder, merge_adapters(model.encoder.state_dict()), config=config)


def ignores_pretrained(encoder: Encoder) -> bool:
    """A registered model that is not made by timm's build_model_with_cfg stays random under pretrained=True."""
    return not hasattr(encoder, "pretrained_cfg")


def run_timm(model: Trained, folder: Path, images: Tensor) -> Tensor:
    options: dict[str, Any] = {"embed_layer": ConvStem} if has_conv_stem(model.spec.model) else {}
    if ignores_pretrained(model.encoder):
        options["checkpoint_path"] = str(folder / "model.safetensors")
    return timm.create_model(f"local-dir:{folder}", pretrained=True, **options).eval()(images)


def write_transformers(model: Trained, folder: Path) -> None:
    _require_extra("transformers", "transformers")
    spec, vit = model.spec, model.encoder
    if getattr(vit, "global_pool", None) in ("max", "avgmax", "map"):
        raise UserError(f"transformers has no ViT that pools by {vit.global_pool}. Use --format timm or onnx.")
    is_dinov2 = _is_dinov2_backbone(vit, spec)
    is_ordinary = is_dinov2 or (has_linear_patches(vit) and _has_ordinary_layers(vit))
    if not is_ordinary or spec.pool == "norm_avg":
        reason = "averages after the final norm" if is_ordinary else "is not a plain ViT"
        if _is_dinov2_backbone(vit, replace(spec, num_classes=0)) and not is_ordinary:
            reason = "is a DINOv2 with a classifier"
        raise UserError(f"transformers has no class for this {spec.model}, which {reason}. Use --format timm or onnx.")
    # Its ViT classifies by the class token only. Its BEiT, with these settings, is a ViT that averages the patches.
    averages = vit.global_pool == "avg"
    if averages and spec.img_size[0] != spec.img_size[1]:
        raise UserError(
            "transformers' ViT that averages its patches takes only square images. Use --format timm or onnx."
        )
    kind = "Beit" if averages else "ViT"
    config: dict[str, Any] = {
        "model_type": kind.lower(),
        "architectures": [kind + ("ForImageClassification" if spec.num_classes else "Model")],
        "hidden_size": vit.embed_dim,
        "num_hidden_layers": len(vit.blocks),
        "num_attention_heads": vit.blocks[0].attn.num_heads,
        "intermediate_size": vit.blocks[0].mlp.fc1.out_features,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-6,
        "image_size": spec.img_size[0] if spec.img_size[0] == spec.img_size[1] else list(spec.img_size),
        "patch_size": vit.patch_embed.patch_size[0],
        "num_channels": spec.img_dim,
        "selfsight": model.description(),
    }
    if averages:
        config |= {"use_absolute_position_embeddings": True, "use_mean_pooling": True, "layer_scale_init_value": 0.0}
    if problem_type := model.build_task().problem_type:
        config["problem_type"] = problem_type
    if spec.num_classes:
        names = model.classes or [str(number) for number in range(spec.num_classes)]
        config |= {"id2label": dict(enumerate(names)), "label2id": {name: number for number, name in enumerate(names)}}
    if is_dinov2:
        state, own_config = dinov2_for_transformers(vit.state_dict())
        config |= own_config
    else:
        state = to_transformers(vit.state_dict(), f"{kind.lower()}." if spec.num_classes else "")
    _write_files(folder, state, config=config, preprocessor_config=describe_processor(model.io))


def _is_dinov2_backbone(vit: Encoder, spec: EncoderSpec) -> bool:
    """As transformers builds it: square, with LayerScale and a plain MLP, and without a classifier."""
    if not (can_mask_patches(vit) and vit.global_pool == "token" and spec.img_size[0] == spec.img_size[1]):
        return False
    block = vit.blocks[0]
    has_its_layout = (
        vit.no_embed_class == (vit.reg_token is not None) and block.mlp.fc1.out_features == 4 * vit.embed_dim
    )
    return has_its_layout and hasattr(block.ls1, "gamma") and not spec.num_classes


def _has_ordinary_layers(vit: Encoder) -> bool:
    block = vit.blocks[0]
    extras = (vit.norm_pre, block.ls1, block.attn.q_norm)
    return all(isinstance(layer, nn.Identity) for layer in extras) and hasattr(block.mlp, "fc1")


def run_transformers(model: Trained, folder: Path, images: Tensor) -> Tensor:
    import transformers

    transformers.logging.disable_progress_bar()
    if model.spec.num_classes:
        return transformers.AutoModelForImageClassification.from_pretrained(folder).eval()(images).logits
    if model.encoder.global_pool == "avg":
        return transformers.AutoModel.from_pretrained(folder).eval()(images).pooler_output
    options = {} if _is_dinov2_backbone(model.encoder, model.spec) else {"add_pooling_layer": False}
    return transformers.AutoModel.from_pretrained(folder, **options).eval()(images).last_hidden_state[:, 0]


class Outputs(nn.Module):
    """A head's logits, values or depth; or an encoder's features."""

    def __init__(self, model: Trained) -> None:
        super().__init__()
        self.encoder, self.classifies, self.task = model.encoder, model.has_head, model.build_task()
        self.head = model.head

    def forward(self, images: Tensor) -> Tensor:
        if not self.classifies:
            return features(self.encoder, images)
        outputs = self.encoder(images) if self.head is None else self.head(self.head.read(self.encoder, images))
        outputs = self.task.at_size(outputs, images.shape[2:])
        return outputs if self.task.output_name == "logits" else self.task.predict(outputs)


def write_onnx(model: Trained, file: Path) -> None:
    _require_extra("onnx", "onnx", "onnxscript", "onnxruntime")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            Outputs(model).eval(),
            (torch.zeros(2, model.spec.img_dim, *model.spec.img_size),),
            input_names=["images"],
            output_names=[model.build_task().output_name if model.has_head else "features"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
        )
    assert program is not None
    # In the other formats, num_classes sizes the library's own classifier, and is 0 beside any other head.
    outputs = {"classes": model.classes, "num_classes": len(model.build_task().names) if model.has_head else 0}
    program.model.metadata_props["selfsight"] = json.dumps(model.description() | outputs)
    program.save(file)  # weights beyond 2 GB go into a second file, FILE.data


def run_onnx(model: Trained, file: Path, images: Tensor) -> Tensor:
    import onnxruntime

    session = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


@torch.no_grad()
def export_checked(model: Trained, kind: str, path: Path) -> float:
    """Write, reload with the format's own library, and compare. Returns the largest relative difference."""
    write, run = {
        "timm": (write_timm, run_timm),
        "transformers": (write_transformers, run_transformers),
        "onnx": (write_onnx, run_onnx),
    }[kind]
    model.encoder.eval()
    write(model, path)
    images = torch.randn(3, model.spec.img_dim, *model.spec.img_size, generator=torch.Generator().manual_seed(0))
    expected = Outputs(model)(images) if kind == "onnx" else model.encoder(images)
    difference = float((run(model, path, images) - expected).abs().max() / expected.abs().max().clamp(min=1e-12))
    if not difference <= TOLERANCE:
        raise UserError(
            f"The outputs of the {kind} export differ from the model's by {difference:.2g} (relative), so it was not "
            "kept. Try another --format."
        )
    return difference


def _write_files(folder: Path, state: dict[str, Tensor], **configs: dict[str, Any]) -> None:
    tensors = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
    # Not save_file: that makes a file which only its owner can read.
    content = safetensors.torch.save(tensors, metadata={"format": "pt"})
    (folder / "model.safetensors").write_bytes(content)
    configs["config"]["weights_sha256"] = hashlib.sha256(content).hexdigest()
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config, indent=2) + "\n")


def _require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise UserError(f"--format {extra} needs more packages. Run: pip install {' '.join(missing)}")
