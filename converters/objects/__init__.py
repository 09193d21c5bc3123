"""Converting dataset objects: torchvision's, and any other of `(image, target)`."""
