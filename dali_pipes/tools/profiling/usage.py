"""How much memory the process holds."""

from pathlib import Path

import torch


def private_megabytes() -> float:
    """Anonymous memory. A store's mapped pages are the page cache's, which ranks share."""
    lines = Path("/proc/self/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    return int(status.get("RssAnon", status["VmRSS"]).split()[0]) / 1024


def gpu_megabytes(device: torch.device) -> float | None:
    """All that is in use on the GPU, as the driver sees it. torch does not count DALI's share."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return (total - free) / 2**20
