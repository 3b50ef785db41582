"""On PYTHONPATH, sets the wall clock ahead by the seconds in the file TEST_CLOCK, which may change."""

import os
import time

real_time = time.time


def stepped_time():
    with open(os.environ["TEST_CLOCK"]) as file:
        return real_time() + float(file.read())


time.time = stepped_time
