"""The handler of SIGBUS belongs to the whole process, so it is there only while a store is read."""

import os

from tests.helpers import REPO, python

#: Prints whether Linux says that the signal is caught, at each moment.
SCRIPT = """
import re, signal, sys
from pathlib import Path
import dali_pipes as dp

def is_caught(_=None):
    mask = re.search(r"SigCgt:\\s*(\\w+)", Path("/proc/self/status").read_text())[1]
    return int(mask, 16) >> (signal.SIGBUS - 1) & 1

store = dp.Store(sys.argv[1])
print("opened", is_caught())
with dp.Loader(store, 4, device="cpu", target_transform=is_caught) as loader:
    print("reading", min(int(caught.min()) for _, caught in loader))
print("closed", is_caught())
"""
SETTING = "DALI_PIPES_HANDLE_SIGBUS"


def moments(store, **variables):
    environment = {**os.environ, "PYTHONPATH": str(REPO), **variables}
    printed = python("-c", SCRIPT, store.path, env=environment).stdout
    return dict(line.split() for line in printed.splitlines())


def test_the_handler_is_installed_only_while_a_loader_reads(jpegs):
    assert moments(jpegs) == {"opened": "0", "reading": "1", "closed": "0"}


def test_the_handler_can_be_turned_off(jpegs):
    assert moments(jpegs, **{SETTING: "0"}) == {"opened": "0", "reading": "0", "closed": "0"}
