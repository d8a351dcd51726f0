"""The standard ResNet-50, with fused convolutions: the default encoder."""
