"""The check reads the stack of a thread that is running."""

import subprocess
import sys

PROGRAM = """
import gc, threading, time
from quiesce._values._stacks import stack_of

class Garbage:
    def __init__(self):
        self.itself = self

    def __del__(self):
        time.sleep(0.001)  # lets the other thread run

def descend(depth):
    if depth:
        return descend(depth - 1)
    time.sleep(0.0001)

def work():
    for number in range(10**9):
        descend(number % 2 * 400)

worker = threading.Thread(target=work, daemon=True)
worker.start()
gc.set_threshold(100)
for _ in range(100):
    time.sleep(0.0001)
    gc.collect(0)
    Garbage()
    stack_of(worker.ident)
assert gc.isenabled()
"""


def test_a_collection_in_the_middle_does_not_crash_it():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=60)
