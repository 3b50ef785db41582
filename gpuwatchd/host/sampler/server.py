"""The sampler's main loop: questions on standard input, each answered from a thread of its own."""

import os
import signal
import sys
import threading
import traceback
from typing import NoReturn

import msgspec

from gpuwatchd.host.protocol import Question
from gpuwatchd.host.sampler.sources import Sources
from gpuwatchd.process.heap import share_one_heap, trim_heap


def main() -> None:
    share_one_heap()
    # Vendor libraries print, so answers get a descriptor that nothing else knows.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    writing = threading.Lock()
    sources = Sources(sysroot=sys.argv[-1])

    def answer(question: Question) -> None:
        try:
            line = msgspec.json.encode({"number": question.number, "body": sources.answer(question.request)})
            with writing:
                answers.write(line + b"\n")
                answers.flush()
            # The first answer imports the vendors' bindings.
            if question.number == 0:
                trim_heap()
        except Exception:
            traceback.print_exc()
            os._exit(1)

    def leave(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sources.close()
        # An orderly exit would run the vendor libraries' destructors, which call the driver.
        os._exit(0)

    signal.signal(signal.SIGTERM, leave)
    decoder = msgspec.json.Decoder(Question)
    for line in sys.stdin.buffer:
        threading.Thread(target=answer, args=(decoder.decode(line),), daemon=True).start()
    leave()
