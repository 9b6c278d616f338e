"""Distillation: its loss against a second computation, and a teacher that never changes."""

import re
import shutil

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from building import build_method, frozen_teacher, shake
from running import METHODS, NANO, TEACHER, checkpoint, metrics, refused, run

from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.encoders.feature_maps import summary_and_map
from selfsight.models.methods.distill import _on_grid
from selfsight.utils.training.trainer import Trainer


def cosine(first, second):
    return (first * second).sum(-1) / np.linalg.norm(first, axis=-1) / np.linalg.norm(second, axis=-1)


def floored(stds):
    return np.maximum(stds, stds.mean() / 10) + 1e-6


@torch.no_grad()
def test_the_loss_is_that_of_a_plain_second_computation(monkeypatch):
    torch.manual_seed(0)
    teacher = frozen_teacher(EncoderSpec("vit_nano", (48, 48), 3, 8))
    method = shake(build_method("distill", EncoderSpec("test_resnet", (64, 64)), {"teacher": teacher})).eval()
    monkeypatch.setattr(method, "_mix", lambda images: images)
    batches = [{"images": torch.rand(3, 3, 64, 64)} for _ in range(2)]
    method.calibrate(batches)
    method.before_step(batches, 0.0)

    images = torch.cat([batch["images"] for batch in batches])
    small = F.interpolate(images, 48, mode="bicubic", antialias=True).clamp(0, 1)
    tokens = teacher.network["encoder"].forward_features((small - 0.5) / 0.25).double().numpy()
    summaries = (tokens[:, 0] - tokens[:, 0].mean(0)) / floored(tokens[:, 0].std(0))
    patches = (tokens[:, 1:] - tokens[:, 1:].mean((0, 1))) / floored(tokens[:, 1:].std((0, 1)))
    last = method.encoder.forward_features(images[3:])  # (3, D, 2, 2)
    own_summaries = method.summary_head(last.mean((2, 3))).numpy()
    own = F.interpolate(method.map_head(last.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), 6, mode="bicubic")
    own = own.flatten(2).mT.numpy()
    errors = np.abs(own - patches[3:])
    expected = (1 - cosine(own_summaries, summaries[3:])).mean() + 0.9 * (1 - cosine(own, patches[3:])).mean()
    expected += 0.1 * np.where(errors < 1, errors**2 / 2, errors - 0.5).mean()
    assert method(batches[1])["loss"].item() == pytest.approx(expected, rel=1e-4)


@torch.no_grad()
def test_a_channel_that_was_silent_at_first_does_not_swamp_the_targets(monkeypatch):
    teacher = frozen_teacher(EncoderSpec("vit_nano", (32, 32), 3, 8))
    method = build_method("distill", EncoderSpec("test_resnet", (32, 32)), {"teacher": teacher}).eval()
    draws, width = torch.Generator().manual_seed(0), method.target_std.shape[1]
    outputs = torch.randn(64, width, generator=draws), torch.randn(64, 2, 2, width, generator=draws)
    monkeypatch.setattr(method, "_teach", lambda _: outputs)
    batch = {"images": torch.rand(64, 3, 32, 32)}
    for output in outputs:
        output[..., 0] = 0
    method.calibrate([batch])
    for output in outputs:
        output[0, ..., 0] = 1
    method.before_step([batch], 0.0)
    for target in (batch["summary_target"], batch["map_target"]):
        assert target.abs().max() < 11 and target[..., 1:].std().item() == pytest.approx(1, abs=0.01)


def test_teacher_and_student_see_the_same_mix():
    teacher = frozen_teacher(EncoderSpec("vit_nano", (32, 32), 3, 8))
    method = build_method("distill", EncoderSpec("test_resnet", (32, 32)), {"teacher": teacher})
    batch = {"images": torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8)}
    method.before_step([batch], 0.0)
    assert not torch.allclose(batch["mixed"], batch["images"] / 255)
    torch.testing.assert_close(batch["summary_target"], teacher(batch["mixed"])[0])


def test_the_teachers_tensors_never_change_and_are_not_saved(tiny, tmp_path, monkeypatch):
    step, seen = Trainer.step, []

    def watched(self, *arguments):
        seen.append(self.objective.teacher)
        return step(self, *arguments)

    monkeypatch.setattr(Trainer, "step", watched)
    run("pretrain", f"{tiny} {METHODS['distill']} --ema 0.5 --base_lr 0.05 --max_epoch 4 --output_dir {tmp_path}")
    stored = timm.create_model(f"local-dir:{TEACHER}", pretrained=True).state_dict()  # it has BatchNorm
    for name, tensor in seen[-1].network["encoder"].state_dict().items():
        assert torch.equal(tensor, stored[name]), name
    saved = checkpoint(tmp_path)
    assert {name.partition(".")[0] for name in saved["ema"]} == {
        "encoder",
        "summary_head",
        "map_head",
        "target_mean",
        "target_std",
    }
    assert saved["settings"]["method"] == "distill" and not torch.equal(
        saved["model"]["target_std"], torch.ones(2, 256)
    )
    assert metrics(tmp_path)[-1]["loss"] < metrics(tmp_path)[1]["loss"]


def test_a_resume_takes_a_moved_teacher_and_refuses_another(tiny, pretrained, tmp_path):
    flags = f"{tiny} {METHODS['distill']} --knn_images 0 --output_dir {tmp_path}/run --resume auto"
    run("pretrain", flags, stop=2)
    assert "now holds other weights" in refused("pretrain", f"{flags} --teacher {pretrained}/encoder")
    run("pretrain", f"{flags} --teacher {shutil.copytree(TEACHER, tmp_path / 'moved')}")


@pytest.mark.parametrize("channels", [1, 5])
def test_a_colour_teacher_for_grey_and_many_bands(channels, tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(8):
        np.save(
            tmp_path / "data" / f"{number}.npy", np.random.default_rng(number).random((40, 40, channels), np.float32)
        )
    torch.save(timm.create_model("test_convnext").state_dict(), tmp_path / "bare.pth")
    flags = f"--root {tmp_path}/data --img_dim {channels} --img_size 32 48 {NANO} --batch_size 4 -accu 1 --max_epoch 1"
    flags += f" --num_workers 0 --teacher {tmp_path}/bare.pth --teacher_size 64 --output_dir {tmp_path}/run"
    assert "--teacher_model" in refused("pretrain", flags)
    assert "how its images were normalised" in refused("pretrain", f"{flags} --teacher_model test_convnext")
    assert f"at {max(channels, 3)} × 64 × 96" in run("pretrain", f"{flags} --teacher_model test_convnext.r160_in1k")


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        ("swin_tiny_patch4_window7_224", 7),
        ("deit_tiny_distilled_patch16_224", 14),
        ("mobilenetv3_small_050", 7),
        ("mixer_s32_224", 7),
        ("pit_ti_224", None),
    ],
)
def test_other_families_give_a_summary_and_a_map(model, grid):
    with torch.device("meta"):
        encoder, images = build_encoder(EncoderSpec(model)).eval(), torch.zeros(2, 3, 224, 224)
    if grid is None:
        with pytest.raises(Exception, match="not a grid of patches"):
            summary_and_map(encoder, images)
    else:
        summary, maps = summary_and_map(encoder, images)
        assert (summary.shape, maps.shape) == ((2, encoder.num_features), (2, encoder.num_features, grid, grid))


def test_mistakes_name_the_cure(tiny, tmp_path):
    flags = f"{tiny} --output_dir {tmp_path}"
    assert "main_lincls.py --eval --knn" in refused("pretrain", f"{flags} --eval --pretrained {TEACHER}")
    assert "hf-hub:OWNER/NAME" in refused("pretrain", f"{flags} {NANO} --teacher facebook/dinov2-small")


def test_a_teacher_tells_how_to_read_the_images(tmp_path):
    for number in range(8):
        np.save(tmp_path / f"{number}.npy", np.random.default_rng(number).integers(0, 4096, (16, 16, 4), np.uint16))
    flags = f"--root {tmp_path} {NANO} --img_size 16 --batch_size 4 -accu 1 --max_epoch 1 --num_workers 0"
    run("pretrain", f"{flags} --bands 4 1 --value_range 0 4095 --output_dir {tmp_path}/first")
    assert "WARNING" not in run(
        "pretrain", f"{flags} --teacher {tmp_path}/first/encoder --output_dir {tmp_path}/second"
    )
    settings = checkpoint(tmp_path / "second")["settings"]
    assert [settings[flag] for flag in ("img_dim", "bands", "value_range")] == [2, [4, 1], [0, 4095]]
    for bands in ("4 1", "1 2 3"):
        printed = run("pretrain", f"{flags} --teacher {tmp_path}/first/encoder --bands {bands} --dry_run")
        assert re.search("From the teacher: .*value_range 0 4095", printed) and "nearly blank" not in printed
    assert "only with labels" in refused(
        "pretrain", f"{flags} --teacher {tmp_path}/first/encoder_best --output_dir {tmp_path}/third"
    )


@pytest.mark.parametrize(("teacher_size", "grid"), [((48, 48), (6, 6)), ((8, 16), (2, 3)), ((32, 16), (4, 3))])
def test_maps_meet_on_the_finer_grid_without_a_bicubic_backward_pass(teacher_size, grid):
    spec = EncoderSpec("test_resnet", (64, 96))  # a map of 2 × 3
    method = build_method("distill", spec, {"teacher": EncoderSpec("vit_nano", teacher_size, 3, 8)})
    batch = {"images": torch.rand(2, 3, 64, 96)}
    method.before_step([batch], 0.0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        method(batch)["loss"].backward()
    operations = " ".join(event.key for event in profile.key_averages())
    assert "convolution_backward" in operations and "bicubic" not in operations
    for maps, matrix in (
        (torch.rand(2, 2, 3, 5), method.student_to_grid),
        (batch["map_target"], method.teacher_to_grid),
    ):
        expected = F.interpolate(maps.permute(0, 3, 1, 2), grid, mode="bicubic").flatten(2).mT
        torch.testing.assert_close(_on_grid(maps, matrix), expected, rtol=0, atol=5e-7 * expected.abs().max())


def test_a_teacher_from_the_hub_is_not_shown_other_values_than_its_own_unasked(tiny, tmp_path, monkeypatch):
    run("export", f"--pretrained {TEACHER} --value_range 0 200 --output {tmp_path}/teacher")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path / "teacher")
    flags = f"{tiny} {NANO} --dry_run --output_dir {tmp_path}/run"
    assert "--value_range 0 200" in refused("pretrain", f"{flags} --teacher hf-hub:someone/teacher")
    assert re.search(
        "From the teacher: .*value_range 0 200", run("pretrain", f"{flags} --teacher local-dir:{tmp_path}/teacher")
    )
