"""What a recipe's slurm section asks for, and whether the nodes' torch can run it."""

import math
import os
import re
import subprocess
from importlib.metadata import version

from truetune.errors import BadInput
from truetune.launch.ranks import tell
from truetune.parallel.version import require_torch_for
from truetune.recipe.schema import Slurm

_TYPE = r"(?:[\w.-]+:)?"  # of a GPU, before their number
_GPUS_OF_A_NODE = re.compile(rf"(?:--gres[= ]\S*?gpu:|--gpus-per-(?:node|task)[= ]){_TYPE}(\d+)(?![\w.:-])")
_GPUS_OF_THE_JOB = re.compile(rf"(?:--gpus[= ]|(?<!\S)-G ?){_TYPE}(\d+)(?![\w.:-])")
_MEMORY = re.compile(r"--mem(-per-\w+)?[= ]|--exclusive(?![=\w])")  # --exclusive=user still shares the node
_MEMORY_VARIABLES = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU", "SBATCH_EXCLUSIVE")
_PRINT_VERSION = "from importlib.metadata import version; print(version('torch'))"
_VERSION_SECONDS = 30


def ranks_per_node(slurm: Slurm) -> int | None:
    """Return None if the job has to count the GPUs that it gets."""
    return slurm.ranks_per_node or slurm.gpus_per_node


def expected_ranks_per_node(slurm: Slurm) -> int:
    """Return the ranks of a node as far as they are known before the job, which directives for GPUs also tell."""
    if ranks := ranks_per_node(slurm):
        return ranks
    directives = " ".join(slurm.directives)
    if found := _GPUS_OF_A_NODE.search(directives):
        return max(1, int(found[1]))
    if found := _GPUS_OF_THE_JOB.search(directives):
        return max(1, math.ceil(int(found[1]) / slurm.nodes))
    return 1


def asks_for_gpus(slurm: Slurm) -> bool:
    return bool(slurm.gpus_per_node or re.search(r"--gpus|--gres\W\S*gpu|(?<!\S)-G", " ".join(slurm.directives)))


def asks_for_memory(slurm: Slurm) -> bool:
    """Tell whether the user asks for memory or whole nodes, by a directive or by one of sbatch's variables."""
    return bool(_MEMORY.search(" ".join(slurm.directives))) or any(name in os.environ for name in _MEMORY_VARIABLES)


def require_torch(slurm: Slurm) -> None:
    """Refuse several ranks on too old a torch now, and not after the wait in the queue. The job checks again."""
    ranks = slurm.nodes * expected_ranks_per_node(slurm)
    if ranks == 1:
        return
    if slurm.python is None:
        require_torch_for(ranks, version("torch"))
        return
    found = _torch_of(slurm.python)
    if found is None:
        return
    try:
        require_torch_for(ranks, found)
    except BadInput as error:
        if not (slurm.setup or slurm.srun_options):
            raise BadInput(f"slurm.python: {error}") from None
        tell(f"slurm.python: {error} The job ends with that unless its setup or container brings a later torch.")


def _torch_of(python: str) -> str | None:
    """Return the version of an interpreter's torch, or None if it does not run on this machine."""
    try:
        done = subprocess.run([python, "-c", _PRINT_VERSION], capture_output=True, text=True, timeout=_VERSION_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 and re.match(r"\d+\.\d+", done.stdout) else None
