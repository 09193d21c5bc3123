"""`dali-pipes bench`, which races dali-pipes against other loaders.

`benchmark` prepares each workload's data. `rounds` starts a `contender_process` for each loader,
and gives those turns.
"""
