"""data2vec's parts on top of MAE."""

import pytest
import torch
from building import NANO, build_method, shake
from running import ROOT, checkpoint, run

from selfsight.benchmarks.race_runs import recipe_entry
from selfsight.models.methods import METHODS
from selfsight.utils.setup.plugins import import_plugin

PLUGIN = ROOT / "benchmarks" / "race_parts.py"


@pytest.fixture(autouse=True)
def plugin():
    import_plugin(PLUGIN)
    yield
    del METHODS["mae_parts"]


def test_several_masks_give_the_mean_of_maes_losses():
    mae, ours = (build_method(name, NANO, {"predict_ratio": 0.25}) for name in ("mae", "mae_parts"))
    ours.load_state_dict(shake(mae).state_dict())
    images, order = torch.rand(2, 2, 32, 48), torch.rand(2, 3, 24).argsort(2)
    apart = torch.stack([mae({"images": images, "ids_shuffle": order[:, mask]})["loss"] for mask in range(3)])
    torch.testing.assert_close(ours({"images": images, "ids_shuffle": order})["loss"], apart.mean())


def test_all_parts_train_on_top_of_the_long_races_recipe(tiny, tmp_path):
    parts = f"--plugin {PLUGIN} --method mae_parts --masks_per_image 2 --mask_block 2 --conv_decoder"
    run(
        "pretrain",
        f"--config race_long {parts} {tiny} -m vit_nano --patch_size 8 --knn_images 0 --output_dir {tmp_path}",
    )
    saved = checkpoint(tmp_path)
    assert saved["settings"]["optimizer"] == "muon" and saved["settings"]["predict_ratio"] == 0.25
    assert saved["optimizer"]["decoder.blocks.0.conv.weight"]["exp_avg"].any()


def test_a_race_knows_the_flags_of_its_recipes_plugin():
    del METHODS["mae_parts"]
    assert recipe_entry(f"race_long --plugin {PLUGIN} --method mae_parts --conv_decoder --max_epoch 7").epochs == 7
