"""Where this process stands in its job, read from the variables that its launcher sets."""

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from vltrain.errors import UserError

LOOPBACK = "127.0.0.1"
JOB_ID = "VLTRAIN_JOB_ID"  # from `vltrain train` to the ranks that it starts

_DEEPSPEED_PORT = 29500
_JOB_PORTS = range(20000, 29400)  # below torch's usual ports, and those that Linux hands out
_PORTS_PER_JOB = 17  # for its steps; shares no factor with the range's length
_SLURM_SHELL_STEPS = 0xFFFFFFF0  # ids from here on are the batch script and salloc's shell
# The variables for the rank, the size, the local rank and the local size.
_MPI = [
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    [f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],  # MPICH and Intel MPI
]
_MPI_JOB = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports", "MPIRUN_ID")

Variables = Mapping[str, str]


@dataclass(frozen=True)
class Placement:
    launcher: str = ""  # "srun", "mpirun", "RANK" for those that set torch's own variables, or none
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # also where the launcher doesn't say, so that all ranks agree
    address: str | None = None  # of rank 0's host. Without one, rank 0 publishes its address and port in a file
    port: int | None = None
    job: str = ""  # the same on all of its ranks, and as different between jobs as the launcher allows
    may_be_alone: bool = False  # the variables would look the same if no other rank had been started
    warning: str | None = None
    knows_local_size: bool = True

    @property
    def is_on_one_host(self) -> bool:
        return self.local_size == self.size

    @property
    def keeps_to_loopback(self) -> bool:
        """Where the launcher doesn't say which ranks share a host, a loopback address for rank 0 says that all do."""
        names_loopback = re.fullmatch(r"localhost|127(\.\d+){3}|::1", self.address or "")
        return self.is_on_one_host or bool(names_loopback and not self.knows_local_size)

    def divided(self, count: int) -> list["Placement"]:
        """The ranks of a task that starts `count` of them, as all the others do."""
        sizes = replace(self, size=self.size * count, local_size=self.local_size * count)
        return [
            replace(sizes, rank=self.rank * count + index, local_rank=self.local_rank * count + index)
            for index in range(count)
        ]

    def variables(self) -> dict[str, str]:
        """As torchrun and DeepSpeed's launcher would set them."""
        values = {"RANK": self.rank, "WORLD_SIZE": self.size, "LOCAL_RANK": self.local_rank}
        values |= {"LOCAL_SIZE": self.local_size, "LOCAL_WORLD_SIZE": self.local_size}
        meeting = {"MASTER_ADDR": self.address, "MASTER_PORT": self.port} if self.address else {}
        return {name: str(value) for name, value in {**values, **meeting}.items() if value is not None}


def read_placement(variables: Variables = os.environ) -> Placement:
    """The innermost launcher counts: srun may start mpirun's daemons, and either may start torchrun."""
    variables = {name: value for name, value in variables.items() if value}
    task = _mpi_task(variables) or _slurm_task(variables)
    if "RANK" in variables and "WORLD_SIZE" in variables:
        placement = _torch_rank(variables, task)
    elif task:
        placement = task
    else:
        placement = Placement(port=_port(variables), warning=_unused_allocation(variables))
    if not (placement.rank < placement.size and 0 < placement.local_size <= placement.size):
        raise UserError(
            f"the launcher's variables make this rank {placement.rank} of {placement.size}, with "
            f"{placement.local_size} on its host, which can't be. Unset any that are left from another job."
        )
    return placement


def check_world_size(task: Placement, ranks_per_task: int = 1, variables: Variables = os.environ) -> None:
    """Scripts often set WORLD_SIZE without RANK. It must then be the size of the job that is formed."""
    size = task.size * ranks_per_task
    if task.launcher != "RANK" and variables.get("WORLD_SIZE") and (wanted := _number(variables, "WORLD_SIZE")) != size:
        raise UserError(
            f"WORLD_SIZE is {wanted}, but the job has {size} rank(s). Start that many with a launcher such as srun or "
            "torchrun, or unset WORLD_SIZE."
        )


def _torch_rank(variables: Variables, task: Placement | None) -> Placement:
    rank, size = _number(variables, "RANK"), _number(variables, "WORLD_SIZE")
    has_local_size = "LOCAL_WORLD_SIZE" in variables or "LOCAL_SIZE" in variables
    if task and task.size == size and not has_local_size:  # a script has only copied some of the task's variables
        return task
    local_rank = _number(variables, "LOCAL_RANK", 0)
    local_size = _number(variables, "LOCAL_WORLD_SIZE", _number(variables, "LOCAL_SIZE", 1))
    address, port, job = variables.get("MASTER_ADDR"), _port(variables), variables.get(JOB_ID, "")
    placement = Placement("RANK", rank, size, local_rank, min(local_size, size), address, port, job)
    placement = replace(placement, knows_local_size=has_local_size)
    if job:
        return placement
    if task and task.size == size and not (address and port):
        return task
    if variables.get("CROSS_SIZE") == "1" and (launcher := _process_that_set("CROSS_SIZE")):
        # DeepSpeed gives every job the same port, so its ranks learn from rank 0 which one was free.
        placement = replace(placement, job=launcher, address=None if port == _DEEPSPEED_PORT else address)
    if not task and placement.is_on_one_host and (size == 1 or _number(variables, "SLURM_JOB_NUM_NODES") > 1):
        return replace(placement, warning=_unused_allocation(variables))
    is_own_launcher = "CROSS_SIZE" in variables or "TORCHELASTIC_RUN_ID" in variables
    if task and task.size > 1 and (size < task.size or (is_own_launcher and placement.is_on_one_host)):
        warning = (
            f"{task.launcher} started {task.size} tasks, but WORLD_SIZE makes this one a separate job of {size} "
            f"rank(s). For one job, let {task.launcher} start vltrain train itself."
        )
        return replace(placement, warning=warning)
    return placement


def _mpi_task(variables: Variables) -> Placement | None:
    for names in _MPI:
        if names[0] not in variables or names[1] not in variables:
            continue
        if names[2] not in variables and "SLURM_PROCID" in variables:  # srun --mpi=pmi2 sets PMI's rank too
            continue
        rank, size, local_rank = (_number(variables, name, 0) for name in names[:3])
        task = Placement("mpirun", rank, size, local_rank, _number(variables, names[3], 1))
        job = " ".join(variables[name] for name in _MPI_JOB if name in variables)
        job = job or f"MPI {variables.get('SLURM_JOB_ID', '')}"
        address, port = variables.get("MASTER_ADDR"), _port(variables)
        if address:
            port = port or _JOB_PORTS[zlib.crc32(job.encode()) % len(_JOB_PORTS)]
        elif port and task.is_on_one_host:
            address = LOOPBACK
        return replace(task, address=address, port=port, job=job, knows_local_size=names[3] in variables)
    return None


def _slurm_task(variables: Variables) -> Placement | None:
    if "SLURM_PROCID" not in variables:
        return None
    rank = _number(variables, "SLURM_PROCID")
    step = _number(variables, "SLURM_STEP_ID", _number(variables, "SLURM_STEPID", 0))
    is_step = any(name.startswith("SLURM_STEP") for name in variables)
    # A batch script and an interactive shell are given task 0's variables, though no other task runs this program.
    is_script = not is_step and ("SLURM_TASK_PID" in variables or "SLURM_GTIDS" in variables)
    if rank == 0 and (is_script or step >= _SLURM_SHELL_STEPS or _is_typed_in_a_step(variables)):
        return None
    size = _number(variables, "SLURM_STEP_NUM_TASKS", _allocated_tasks(variables))
    node_list = _first_set(variables, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    local_rank = _number(variables, "SLURM_LOCALID", 0)
    if counts := _first_set(variables, "SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"):
        local_size = tasks_on_node(counts, _number(variables, "SLURM_NODEID", 0))
    else:
        local_size = max(1, size // max(1, _number(variables, "SLURM_NNODES", size)))
    address = LOOPBACK if local_size == size else node_list and first_host(node_list)
    job = _number(variables, "SLURM_JOB_ID", _number(variables, "SLURM_JOBID", 0))
    port = _port(variables) or (_JOB_PORTS[(job * _PORTS_PER_JOB + step) % len(_JOB_PORTS)] if size > 1 else None)
    address = variables.get("MASTER_ADDR", address)
    may_be_alone = rank == 0 and not is_step
    return Placement("srun", rank, size, local_rank, local_size, address, port, f"Slurm {job}.{step}", may_be_alone)


def _is_typed_in_a_step(variables: Variables) -> bool:
    """As after `srun --pty bash`. Steps started from there inherit the variable, but have no terminal."""
    is_the_task = variables.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in variables and not is_the_task and psutil.Process().terminal() is not None


def _allocated_tasks(variables: Variables) -> int:
    return _number(variables, "SLURM_NTASKS", _number(variables, "SLURM_NPROCS", 1))


def _unused_allocation(variables: Variables) -> str | None:
    tasks, hosts = _allocated_tasks(variables), _number(variables, "SLURM_JOB_NUM_NODES", 1)
    if tasks == hosts == 1:
        return None
    allocated = f"{tasks} tasks (SLURM_NTASKS)" if tasks > 1 else f"{hosts} hosts"
    return (
        f"Slurm has allocated {allocated}, but srun did not start this program, so it runs once, on this host alone. "
        "To train on all of them as one job, use srun vltrain train."
    )


def first_host(node_list: str) -> str:
    """Of a list in Slurm's notation: `gpu-[01-03,7],cpu-1` begins with `gpu-01`."""
    host = re.sub(r"\[(\d+)[\d,-]*\]", r"\1", node_list).split(",")[0]
    if not re.fullmatch(r"[\w.:-]+", host):
        raise UserError(f"Slurm's node list '{node_list}' can't be read. Set MASTER_ADDR to the first host's name.")
    return host


def tasks_on_node(counts: str, node: int) -> int:
    """`8(x2),4` says that two nodes have eight tasks each, and the third has four."""
    rest = node
    for group in counts.split(","):
        if not (match := re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", group)):
            break
        if (rest := rest - int(match[2] or 1)) < 0:
            return int(match[1])
    raise UserError(
        f"Slurm's tasks per node, '{counts}', give none for node {node}. Leave its variables as srun sets them."
    )


def _process_that_set(name: str) -> str | None:
    """Names the nearest ancestor that lacks the variable, and so the launcher, even through a wrapper script."""
    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            if name not in process.environ():
                return f"process {process.pid}"
    return None


def _first_set(variables: Variables, *names: str) -> str | None:
    return next((variables[name] for name in names if name in variables), None)


def _port(variables: Variables) -> int | None:
    if "MASTER_PORT" not in variables:
        return None
    if not 0 < (port := _number(variables, "MASTER_PORT")) < 1 << 16:
        raise UserError(f"MASTER_PORT is {port}. Choose one from 1 to 65535, or unset it.")
    return port


def _number(variables: Variables, name: str, default: int = 0) -> int:
    if not (text := variables.get(name, str(default)).strip()).isdecimal():
        raise UserError(f"{name} is '{text}', where a whole number is needed. Correct it, or unset it.")
    return int(text)
