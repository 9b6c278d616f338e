"""The table of the views that a pre-training method can ask for."""

from selfsight.data.views.block_masks import BlockMasks
from selfsight.data.views.many_views import ManyViews, WholeAndCrop
from selfsight.data.views.multi_crop import MultiCrop
from selfsight.data.views.transforms import JitteredView, RandomView, TwoViews

VIEWS: dict[str, type[RandomView]] = {
    "one": RandomView,
    "jittered": JitteredView,
    "two": TwoViews,
    "multi_crop": MultiCrop,
    "many": ManyViews,
    "whole_and_crop": WholeAndCrop,
    "block_masks": BlockMasks,
}
