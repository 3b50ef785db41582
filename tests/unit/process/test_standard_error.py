"""Logging to a descriptor whose reader has stopped."""

import logging
import os
import re

from gpuwatchd.process.standard_error import QueuedHandler


def log(handler, message):
    handler.handle(logging.makeLogRecord({"msg": message}))


def test_the_oldest_records_are_dropped_and_counted_in_their_place():
    reading, writing = os.pipe()
    handler = QueuedHandler(writing, limit=5)
    for number in range(100):
        # Longer than a pipe, so that the first write blocks.
        log(handler, f"{number} {'x' * 100_000}")
    expected = 0
    with open(reading) as lines:
        while expected < 100:
            line = lines.readline()
            number = int(line.split()[0])
            if re.fullmatch(r"\d+ log records were dropped, .*\n", line):
                expected += number
            else:
                assert number == expected
                expected += 1
    assert (line.split()[0], handler.dropped >= 90) == ("99", True)
    os.close(writing)


def test_a_closed_pipe_or_a_bad_record_prints_nothing_elsewhere(capfd):
    reading, writing = os.pipe()
    os.close(reading)
    handler = QueuedHandler(writing)
    log(handler, "lost")
    handler.handle(logging.makeLogRecord({"msg": "%d", "args": ("text",)}))
    handler.flush()
    assert (handler.dropped, capfd.readouterr().err) == (1, "")
    os.close(writing)
