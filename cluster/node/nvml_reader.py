"""A program that reports every GPU's utilisation to the runner's `GpuMonitor`, once a second.

It is shipped beside a copy of `nvidia-ml-py`. Its standard input is a socket, to which it writes
each reading as a line of JSON. It exits when the runner closes that, or if NVML does not start.
"""

import json
import os
import sys
import threading
import time
from contextlib import suppress

import pynvml  # type: ignore[import-not-found]

INTERVAL = 1.0  # NVML's figure is for the last sixth of a second or more, and a second at most
SOCKET = 0


def main() -> None:
    threading.Thread(target=_start_readers, daemon=True).start()
    with suppress(OSError):
        os.read(SOCKET, 1)
    os._exit(0)  # a normal exit would run NVML's destructors, which can hang


def _start_readers() -> None:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        print(f"GPU utilisation is not measured: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    for index in range(count):  # each has a thread, so that one that hangs stops no other
        threading.Thread(target=_keep_reading, args=(index,), daemon=True).start()


def _keep_reading(index: int) -> None:
    while True:
        with suppress(pynvml.NVMLError, OSError):  # a GPU that fails gives no reading
            device = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid, model = pynvml.nvmlDeviceGetUUID(device), pynvml.nvmlDeviceGetName(device)
            percent = pynvml.nvmlDeviceGetUtilizationRates(device).gpu
            os.write(SOCKET, f"{json.dumps([index, uuid, model, percent])}\n".encode())
        time.sleep(INTERVAL)


if __name__ == "__main__":
    main()
