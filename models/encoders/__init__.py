"""timm backbones: building them by name, and the forward passes that methods and heads share."""
