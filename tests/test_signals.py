import faulthandler
import os
import signal
import threading

import pytest

from keyrow import signals
from tests.faults import at_every_moment, signalled_at, start_child


@pytest.fixture
def handled():
    """The user signals whose handlers have run. The first one's raises."""
    numbers = []

    def handle(number, _):
        numbers.append(number)
        if number == signal.SIGUSR1:
            raise TimeoutError

    before = {number: signal.signal(number, handle) for number in (signal.SIGUSR1, signal.SIGUSR2)}
    yield numbers
    for number, handler in before.items():
        signal.signal(number, handler)


def test_each_handler_runs_once_the_outermost_block_has_ended(handled):
    def work():
        with signals.deferred():
            with signals.deferred():
                signal.raise_signal(signal.SIGUSR1)
            sender = threading.Thread(target=signal.raise_signal, args=[signal.SIGUSR2])
            sender.start()
            sender.join()
            signals.allow_ctrl_c()
            handled.append("end")

    with pytest.raises(TimeoutError):
        work()
    assert handled == ["end", signal.SIGUSR1, signal.SIGUSR2]


def test_a_signal_at_the_edge_of_a_block_leaves_all_handlers_as_they_were(handled):
    own = signal.getsignal(signal.SIGUSR2)

    def work():
        with signals.deferred():
            pass

    def trial(moment):
        outcomes = signalled_at(moment, work), signalled_at(moment, work, lambda *_: work())
        assert signal.getsignal(signal.SIGUSR2) is own
        return any(outcomes)

    at_every_moment(trial)


def test_a_handler_that_is_set_inside_a_block_stays(handled):
    with signals.deferred():
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGUSR2) is signal.SIG_IGN


def test_a_native_handler_on_top_of_pythons_goes_on_working(handled, tmp_path):
    with open(tmp_path / "stacks", "w") as file:
        faulthandler.register(signal.SIGUSR2, file, all_threads=False, chain=True)
        with signals.deferred():
            signal.raise_signal(signal.SIGUSR2)
        signal.raise_signal(signal.SIGUSR2)
        faulthandler.unregister(signal.SIGUSR2)
    assert ((tmp_path / "stacks").read_text().count("most recent call"), len(handled)) == (2, 2)


def test_a_child_that_another_thread_forks_meanwhile_handles_only_its_own_signals(handled):
    def in_the_child():
        signal.raise_signal(signal.SIGUSR2)
        os._exit(len(handled))

    children = []
    with signals.deferred():
        signal.raise_signal(signal.SIGUSR2)
        forker = threading.Thread(target=lambda: children.append(start_child(in_the_child)))
        forker.start()
        forker.join()
    children[0].join(60)
    assert (children[0].exitcode, handled) == (1, [signal.SIGUSR2])
