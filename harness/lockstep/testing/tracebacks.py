"""Makes tracebacks end at the user's line."""

import types


def _is_ours(frame: types.FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("lockstep.")


def users_line(frame: types.FrameType | None) -> types.TracebackType | None:
    """A traceback of one entry: the line that called into Lockstep."""
    while frame and _is_ours(frame):
        frame = frame.f_back
    return frame and types.TracebackType(None, frame, frame.f_lasti, frame.f_lineno)


def trim(traceback: types.TracebackType | None) -> None:
    """Drops Lockstep's frames, in place. The first entry stays, as the interpreter holds it."""
    while traceback:
        following = traceback.tb_next
        while following and _is_ours(following.tb_frame):
            following = following.tb_next
        traceback.tb_next = following
        traceback = following
