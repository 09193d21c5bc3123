"""From a graph of operations to a running DALI pipeline.

Each operation becomes a `Stage`, with two sides. `emit` adds its DALI operators to the pipeline,
once. `plan` computes those operators' per-sample inputs on the host, for each batch. Where the CPU
and the GPU need different operators, the stage asks the `Backend`.
"""
