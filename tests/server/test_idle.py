import os
import time

import psutil


def test_an_idle_server_uses_no_cpu(server):
    server.post("/v1/completions", model="tiny", prompt=list(range(1, 200)), max_tokens=4)  # This wakes every thread.
    server.wait_until_idle()
    processes = psutil.Process(server.process.pid), server.engine

    def ticks():
        return sum(sum(process.cpu_times()[:2]) for process in processes) * os.sysconf("SC_CLK_TCK")

    time.sleep(0.2)
    before = ticks()
    time.sleep(1)
    assert ticks() - before < 5  # One thread that stayed awake would take a hundred.
