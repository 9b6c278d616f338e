"""main_lincls.py: linear probes and k-NN."""

import sys

import torch
from running import ROOT, checkpoint, finish, free_port, metrics, refused, run

from selfsight.models.encoders.build import EncoderSpec, build_encoder


def test_each_head_learns_as_it_would_alone_and_cached_features_change_nothing(tiny, pretrained, tmp_path):
    flags = f"{tiny} --pretrained {pretrained}/encoder --crop_min 1 --hflip 0 --crop_pct 1"
    printed = run("lincls", f"{flags} --lr 0.01 0.1 --cache_features --output_dir {tmp_path}/both")
    assert "best, picked on the validation set" in printed
    run("lincls", f"{flags} --lr 0.1 --output_dir {tmp_path}/alone")
    together, alone = (checkpoint(tmp_path / name)["model"] for name in ("both", "alone"))
    torch.testing.assert_close(together["heads.1.weight"], alone["heads.0.weight"], atol=5e-5, rtol=0)  # half precision
    assert not torch.allclose(together["heads.0.weight"], alone["heads.0.weight"], atol=1e-3)


def test_a_probe_leaves_batch_norm_statistics_alone(tiny, tmp_path):
    source = build_encoder(EncoderSpec("resnet10t", img_dim=1)).state_dict()
    torch.save(source, tmp_path / "encoder.pth")
    printed = run(
        "lincls", f"{tiny} -a resnet10t --pretrained {tmp_path}/encoder.pth --eval_epoch 1 --output_dir {tmp_path}/run"
    )
    assert printed.count("the encoder's weights have not changed") == 1
    trained = checkpoint(tmp_path / "run")["model"]
    assert all(torch.equal(tensor, trained[f"encoder.{name}"]) for name, tensor in source.items())


def test_the_probe_notices_an_encoder_that_moves(tiny, tmp_path, monkeypatch):
    monkeypatch.delattr("selfsight.models.tasks.probes.Probe.train")
    assert "running_mean changed" in refused(
        "lincls", f"{tiny} -a resnet10t --pretrained random --no_cache_features --output_dir {tmp_path}"
    )


def test_knn_alone(tiny, pretrained, tmp_path):
    run("lincls", f"{tiny} --pretrained {pretrained}/encoder --eval --knn --pool avg --output_dir {tmp_path}")
    assert [line["knn_acc1"] for line in metrics(tmp_path)] == [metrics(pretrained)[-1]["knn_acc1"]]


def test_moco_command_line_with_its_own_launcher(clothes, tmp_path):
    state = build_encoder(EncoderSpec("moco_vit_small", (32, 32))).state_dict()
    torch.save({"state_dict": {f"module.base_encoder.{k}": v for k, v in state.items()}}, tmp_path / "moco.pth.tar")
    flags = (
        f"-a vit_small --lr=3 -b 32 -j 1 --epochs 1 --wd 0 -p 1 --dist-url tcp://127.0.0.1:{free_port()} "
        f"--multiprocessing-distributed --world-size 1 --rank 0 --pretrained moco.pth.tar {clothes}"
    )
    assert " * Acc@1" in finish([sys.executable, ROOT / "main_lincls.py", *flags.split()], cwd=tmp_path)
    assert metrics(tmp_path / "weights" / "custom" / "moco_vit_small" / "lincls")[0]["lr"] == 3 * 32 / 256
