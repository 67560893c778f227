"""Every batch comes once, through signals, errors and forks."""

import os
import threading

import pytest
import torch

import keyrow as kr
from tests.faults import at_every_moment, signalled_at, start_child
from tests.reference import table_of
from tests.waiting import until


def new_loader(**options):
    return kr.Loader({"x": list(range(6))}, columns={"x": kr.Id()}, batch_size=2, **options)


def rest_of(loader, epochs=2):
    batches = []
    while loader.epoch < epochs:
        batches += [batch["x"].tolist() for batch in loader]
    return batches


@pytest.mark.parametrize("options", [{"prefetch": 0}, {"prefetch": 2, "shuffle": True}], ids=str)
@pytest.mark.parametrize("way", ["Ctrl-C", "a handler"])
def test_a_signal_loses_no_batch_of_a_pass_or_of_a_saved_state(options, way):
    expected = rest_of(new_loader(**options))

    def trial(moment):
        loader, seen, saved = new_loader(**options), [], []
        batches = iter(loader)

        def take_all():
            for batch in batches:
                seen.append(batch["x"].tolist())

        def save(*_):
            saved.extend([len(seen), loader.state_dict()])

        if not signalled_at(moment, take_all, *[save] * (way != "Ctrl-C")):
            return False
        save()
        (resumed := new_loader(**options)).load_state_dict(saved[1])
        assert rest_of(resumed) == expected[saved[0] :]
        take_all()
        assert seen + rest_of(loader) == expected
        return True

    at_every_moment(trial)
    until(lambda: "keyrow-loader" not in [thread.name for thread in threading.enumerate()])


def test_after_an_error_a_pass_goes_on_with_the_batch_that_failed():
    source, outcomes = table_of({n: n for n in range(6)}), iter([1, 0])
    read = source.read
    batches = iter(new_loader(joins=[kr.Join(source, on="x", name="row")]))
    source.read = lambda ids: (1 / next(outcomes, 1), read(ids))[1]
    first = next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    rows = torch.cat([batch["row"] for batch in [first, *batches]])
    assert rows.flatten().tolist() == list(range(6))


def test_a_forked_child_carries_on_with_its_parents_pass():
    batches = iter(new_loader(prefetch=1))
    next(batches)
    child = start_child(lambda: os._exit(sum(int(batch["x"].sum()) for batch in batches)))
    child.join(60)
    child.kill()
    assert (child.exitcode, len(list(batches))) == (2 + 3 + 4 + 5, 2)


def test_a_second_thread_on_one_iterator_is_refused_and_takes_no_batch():
    source, refusals = table_of({n: n for n in range(6)}), []
    batches = iter(new_loader(joins=[kr.Join(source, on="x", name="row")]))

    def read(ids):  # in the loader's thread, while the first caller waits
        if not refusals:
            with pytest.raises(kr.KeyrowError, match="each thread its own"):
                refusals.append(True), next(batches)
        return kr.Table.read(source, ids)

    source.read = read
    assert torch.cat([batch["x"] for batch in batches]).tolist() == list(range(6))
    assert refusals
