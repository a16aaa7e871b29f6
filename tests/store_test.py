import gc
import io
import os
import pickle
import socket
import tempfile

import ml_dtypes
import numpy as np
import pytest

from lockstep import store
from lockstep.backends.wire import Channel
from lockstep.errors import UsageError


def large(seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal([512, 512]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8])
def test_a_stored_weight_is_a_read_only_snapshot(dtype):
    given = large(dtype=dtype).T
    stored, expected = store.weight(given), given.copy()
    given[...] = 0
    assert stored.dtype == dtype and np.array_equal(stored, expected)
    assert store.place_of(stored) and not stored.flags.writeable


def test_equal_weights_are_stored_once_and_nearly_equal_ones_twice():
    first, other = store.weight(large(1)), large(1)
    assert store.place_of(store.weight(other)) == store.place_of(first)
    other[100, 3] = np.nextafter(other[100, 3], 9)
    stored = store.weight(other)
    assert np.array_equal(stored, other) and store.place_of(stored) != store.place_of(first)


def test_small_arrays_and_text_are_left_alone():
    for array in (np.ones(100), np.array([b"x"] * 100_000, object)):
        assert store.weight(array) is array


def test_writable_copies_change_neither_the_weight_nor_each_other():
    stored = store.weight(large(2))
    first, second = store.writable(stored), store.writable(stored)
    first += 1
    assert np.array_equal(stored, large(2)) and np.array_equal(second, large(2))
    assert np.array_equal(first, large(2) + 1) and not store.place_of(first)


def test_only_the_place_goes_to_a_local_worker_or_into_a_pickle():
    stored, (ours, theirs) = store.weight(large(3)), socket.socketpair()
    with ours, theirs:
        ours.settimeout(5)  # A megabyte would not fit the socket's buffer.
        Channel(ours, is_local=True).send({}, [stored, stored[256:]])
        whole, half = Channel(theirs).receive()[1]
    assert np.array_equal(whole, large(3)) and np.array_equal(half, large(3)[256:])
    store.pickle_into(file := io.BytesIO(), [stored])
    assert len(file.getvalue()) < 1000
    assert np.array_equal(pickle.loads(file.getvalue())[0], large(3))


def test_a_table_keeps_its_later_arrays_in_a_file_that_goes_with_it(monkeypatch):
    monkeypatch.setattr(store, "_IN_MEMORY_BYTES", 3 << 20)
    table = store.Arrays((seed, large(seed)) for seed in range(5))
    places = [store.place_of(table[seed]) for seed in range(5)]
    assert [*map(bool, places)] == [False] * 3 + [True] * 2
    assert all(np.array_equal(table[seed], large(seed)) for seed in range(5))
    assert os.readlink(places[-1].path).endswith("(deleted)")
    del table
    gc.collect()
    with pytest.raises(FileNotFoundError):
        store.bytes_at(places[-1], 8)


def test_a_temporary_folder_that_cannot_be_written_to_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(UsageError, match=r"gone: No such file.*Set TMPDIR"):
        store.Store().add(large())
