import pytest
import timm
import torch

from selfsight.models.tasks.familiarity import summaries_of


@pytest.mark.parametrize(
    ("model", "block", "summarise"),
    [
        ("test_vit", "blocks.3", lambda tokens: tokens[:, 0]),
        ("test_resnet", "layer2.0", lambda maps: maps.mean((2, 3))),
        ("test_convnext", "stages.2.blocks.1", lambda maps: maps.mean((2, 3))),
        ("test_mambaout", "stages.2.blocks.1", lambda channels_last: channels_last.mean((1, 2))),
    ],
)
def test_an_image_is_summarised_two_thirds_up_in_any_layout(model, block, summarise):
    encoder, expected = timm.create_model(model).eval(), []
    encoder.get_submodule(block).register_forward_hook(lambda _, __, output: expected.append(summarise(output)))
    with torch.no_grad(), summaries_of(encoder) as seen:
        encoder(torch.rand(2, *encoder.pretrained_cfg["input_size"]))
    torch.testing.assert_close(seen, expected)
