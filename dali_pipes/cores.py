"""How many cores a process may use, under containers, schedulers and launchers."""

import os
import re

#: Where launchers that start each rank themselves say how many run on this machine.
_MPI_TASKS = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_SLURM_TASKS = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE")


def usable_cores() -> int:
    """Those that the process is bound to, within its container's CPU quota."""
    from loky import cpu_count

    return int(cpu_count())


def local_ranks(world_size: int, gpus: int) -> int:
    """How many ranks share this machine. Lightning does not say, but starts one for each GPU."""
    tasks = _tasks()
    guess = tasks if tasks > 1 else min(world_size, gpus or world_size)
    return _number("LOCAL_WORLD_SIZE") or guess


def share_of_cores(world_size: int, gpus: int) -> int:
    """One rank's share. A scheduler may have bound each task to its share already."""
    bound, tasks = len(os.sched_getaffinity(0)), _tasks()
    all_cores = os.cpu_count() or 1
    on_machine = _number("SLURM_CPUS_ON_NODE") or all_cores
    of_task = _number("SLURM_CPUS_PER_TASK") or on_machine // tasks
    cores = usable_cores() * min(of_task, bound) // bound
    ranks_in_task = max(local_ranks(world_size, gpus) // tasks, 1)
    return max(cores // ranks_in_task, 1)


def _tasks() -> int:
    """A batch script sees its job's task count too, but without `srun` it is one task."""
    in_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    variables = _MPI_TASKS if in_script else _MPI_TASKS + _SLURM_TASKS
    return _number(*variables) or 1


def _number(*names: str) -> int:
    """The first of these variables that is set, or 0. SLURM writes such as `4(x2),3`."""
    found = (re.match(r"\d+", os.environ.get(name, "")) for name in names)
    return next((int(match[0]) for match in found if match), 0)
