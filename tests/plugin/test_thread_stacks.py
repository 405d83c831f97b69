import gc
import subprocess
import sys
import threading

from snapserve_vllm import thread_stacks

# A finaliser that sleeps lets the other thread run in the middle of a collection.
_RACE = """
import gc, random, threading, time
from snapserve_vllm import thread_stacks

class Garbage:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        time.sleep(0.0001)

def narrow(depth):
    return (narrow if depth % 2 else wide)(depth - 1) if depth else time.sleep(0)

def wide(depth, a=True, b=True, c=True, d=True):
    return narrow(depth - 1) if depth else None

def work():
    while True:
        random.choice([narrow, wide])(random.randrange(60))

worker = threading.Thread(target=work, daemon=True)
worker.start()
gc.set_threshold(10)
for _ in range(5000):
    Garbage()
    assert "Thread.run" in thread_stacks.functions_of(worker.ident)
    time.sleep(0)
"""


def test_a_running_thread_is_read_whole_while_garbage_is_collected():
    result = subprocess.run([sys.executable, "-c", _RACE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_collectors_settings_are_as_before_afterwards():
    thresholds = gc.get_threshold()
    assert sys._getframe().f_code.co_qualname in thread_stacks.functions_of(threading.get_ident())
    assert gc.get_threshold() == thresholds


def test_a_stack_that_ends_in_a_suspended_generator_is_not_taken_for_the_whole(monkeypatch):
    generator = (number for number in range(2))
    next(generator)
    monkeypatch.setattr("sys._current_frames", lambda: {1: generator.gi_frame})
    assert thread_stacks.functions_of(1) is None
