"""From transforms to a DALI pipeline, for the GPU or the CPU.

A recipe becomes a list of stages. Each stage has two sides: `define` adds its operators to the
graph once, and `plan` computes those operators' per-sample arguments on the host for each batch.
"""
