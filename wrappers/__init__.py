"""What PyTorch programs use. Only this package imports torch."""
