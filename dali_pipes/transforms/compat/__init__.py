"""Translating the recipes of torchvision and timm."""
