# Adapts a published encoder to your images, without labels. Add --root. The method's own defaults are the recipe.
method: infonce
pretrained: hf-hub:facebook/dinov2-small
