"""On PYTHONPATH, sets the wall clock ahead by the seconds in the file TEST_CLOCK, which may change."""

import datetime
import os
import time

real_time = time.time
real_datetime = datetime.datetime


def stepped_time():
    with open(os.environ["TEST_CLOCK"]) as file:
        return real_time() + float(file.read())


class AnyDatetime(type):
    def __instancecheck__(cls, instance):
        return isinstance(instance, real_datetime)


class SteppedDatetime(real_datetime, metaclass=AnyDatetime):
    """`datetime.now`, which APScheduler reads, does not go through `time.time`."""

    @classmethod
    def now(cls, tz=None):
        return real_datetime.fromtimestamp(stepped_time(), tz)


time.time = stepped_time
datetime.datetime = SteppedDatetime
