import pytest
import torch
from building import ALL, build_method
from reference import assert_matches, lejepa_parts
from running import ROOT, on_ranks

from selfsight.models.methods.lejepa import invariance, sigreg


def test_sigreg_equals_the_authors():
    known, z, directions = lejepa_parts()
    statistic = sigreg(z, directions)
    torch.testing.assert_close(statistic, torch.tensor(known["per_slice"]), rtol=1e-4, atol=0)
    assert_matches(torch.autograd.grad(statistic.mean(), z)[0], known["sigreg_grad"])
    for scale, name in ((1, "sigreg"), (0, "sigreg_collapsed"), (10, "sigreg_times_10")):
        assert sigreg(scale * z, directions).mean().item() == pytest.approx(known[name], rel=1e-4)


def test_the_loss_equals_the_authors_with_and_without_local_views():
    known, z, directions = lejepa_parts()
    method = build_method(*ALL["lejepa-resnet"])  # four global views and a weight of 0.02, as in the authors' example
    method.projector.forward = lambda _: z.flatten(0, 1)
    batch = {name: torch.rand(8, 2, 32, 48) for name in method.global_views}
    loss = method(batch | {"directions": directions})["loss"]
    assert loss.item() == pytest.approx(known["all_global"]["loss"], rel=1e-4)
    assert_matches(torch.autograd.grad(loss, z)[0], known["all_global"]["grad"])
    assert invariance(z, 2).item() == pytest.approx(known["two_global"]["invariance"], rel=1e-4)
    assert_matches(torch.autograd.grad(invariance(z, 2), z)[0], known["two_global"]["invariance_grad"])


def test_on_two_ranks_lejepa_and_infonce_have_the_gradients_of_one():
    assert on_ranks(2, ROOT / "tests" / "support" / "gradients_on_ranks.py").count("gradients agree") == 2
