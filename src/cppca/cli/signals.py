"""What Ctrl-C, `kill` and a closed terminal do to a command."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
# A closing terminal or a repeated Ctrl-C sends several signals. Those that follow within this time
# are ignored, so that partial outputs still get removed.
_ECHO_SECONDS = 2.0


def leave(number: int) -> None:
    """Exit as shells expect after a signal. Unwinding removes partial outputs."""
    sys.exit(128 + number)


@contextmanager
def on_stop(action: Callable[[int], None]) -> Iterator[None]:
    """Call `action` with the number of any signal that asks the command to stop."""
    quiet_until = 0.0

    def handle(number: int, _frame: object) -> None:
        nonlocal quiet_until
        if time.monotonic() >= quiet_until:
            quiet_until = time.monotonic() + _ECHO_SECONDS
            action(number)

    # A signal that is being ignored, as under nohup, stays so. Only the main thread gets any.
    numbers = _STOPS if threading.current_thread() is threading.main_thread() else []
    heard = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, handle) for number in heard}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
