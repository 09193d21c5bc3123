import os
import signal
import sys
import warnings

import dali_pipes as dp

warnings.filterwarnings("ignore", ".*fork")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
loader = dp.Loader(sys.argv[2], 2, device="cpu")
batches = iter(loader)
count = len(next(batches)[1])
if sys.argv[1] == "endless":
    print("running", flush=True)
    while True:
        list(loader)
for action in (lambda: None, loader.close, lambda: list(loader)):
    if not (child := os.fork()):
        action()
        sys.exit()
    print(os.waitpid(child, 0)[1], flush=True)
print(count + sum(len(labels) for _, labels in batches))
next(iter(loader))
