"""A gang whose members add up their ranks. None can finish unless all run at once."""

import os
import socket
import time

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
master = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def connect() -> socket.socket:
    for _ in range(600):
        try:
            return socket.create_connection(master)
        except ConnectionRefusedError:
            time.sleep(0.1)
    raise SystemExit("rank 0 did not come up")


if rank == 0:
    with socket.create_server(master) as server:
        peers = [server.accept()[0] for _ in range(size - 1)]
    total = sum(int(peer.recv(64)) for peer in peers)
    for peer in peers:
        peer.sendall(b"%d" % total)
else:
    peer = connect()
    peer.sendall(b"%d" % rank)
    total = int(peer.recv(64))

time.sleep(2)
gpus = os.environ["CUDA_VISIBLE_DEVICES"]
where = f", on GPU {gpus}" if gpus else ""
print(f"rank {rank} of {size}{where}: the sum is {total}")
