"""The few operations to which all transforms are lowered, and the pass that fuses them."""
