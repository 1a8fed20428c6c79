"""A driver gets a message from each worker. Workers never exit by themselves. See groups.yaml."""

import os
import signal
import socket
import time

driver = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))

if os.environ["RAYKORN_GROUP"] == "driver":
    with socket.create_server(driver) as server:
        for _ in range(int(os.environ["WORLD_SIZE"]) - 1):
            print(server.accept()[0].recv(64).decode())
else:
    while (connection := socket.socket()).connect_ex(driver):
        time.sleep(0.1)
    connection.sendall(f"worker {os.environ['RAYKORN_GROUP_INDEX']} is ready".encode())
    signal.pause()
