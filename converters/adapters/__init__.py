"""Converters for dataset objects, such as torchvision's and Hugging Face's."""
