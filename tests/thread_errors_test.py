"""Looking at other threads must not hang the process."""

import gc
import sys

from lockstep import thread_errors


def test_no_garbage_is_collected_while_the_list_of_threads_is_locked():
    """A collection there can deadlock with a thread that is starting another."""
    inside = []

    def profile(_frame, event, function):
        if function is sys._current_frames:
            inside.append(event == "c_call" and gc.isenabled())

    sys.setprofile(profile)
    try:
        thread_errors.working_threads(set())
    finally:
        sys.setprofile(None)
    assert inside == [False, False] and gc.isenabled()
