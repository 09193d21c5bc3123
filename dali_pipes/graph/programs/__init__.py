"""Pixel programs: a short list of steps for each sample, in place of many DALI operators.

`planning` draws a batch's programs, in the form that `steps` defines. On the CPU, `interpreter`
runs them inside DALI's pipeline. On a GPU, `kernel.cu` runs them on DALI's output: `launches`
packs its arguments, and `cuda` compiles and starts it. Those last three need no DALI.
"""
