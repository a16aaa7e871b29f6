"""Finds what changed in a source tree, and the files that include or import it."""

import ast
import contextlib
import os
import posixpath
import re
import subprocess
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from lockstep.errors import UsageError, first_line
from lockstep.suite.survey import source_files

MAX_SOURCE_BYTES = 16 << 20
"""A larger file is generated data, and is not read."""

_INCLUDERS = frozenset(
    ".c .cc .cpp .cxx .cu .cuh .h .hh .hpp .hxx .inc .inl .def .ipp .td .m .mm .cl .glsl .comp "
    ".metal .hip .s".split()
)
# C's #include and #import, and TableGen's include.
_INCLUDE = re.compile(r"""^[ \t]*(?:#[ \t]*)?(?:include|import)[ \t]*(["<])([^">\n]+)[">]""", re.M)


def git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, check=False)
    except OSError:
        raise UsageError("git is not installed. Install it, and put it on PATH.") from None
    if done.returncode:
        raise UsageError(
            f"git {arguments[0]} failed in {folder}: {first_line(os.fsdecode(done.stderr))}"
        )
    return os.fsdecode(done.stdout)


def root_of(folder: Path) -> Path:
    with contextlib.suppress(UsageError):
        return Path(git(folder, "rev-parse", "--show-toplevel").rstrip("\n"))
    return folder


def changed_since(root: Path, ref: str) -> list[str]:
    """What differs from the point where HEAD left `ref`, uncommitted and new files included."""
    try:
        base = git(root, "merge-base", "--end-of-options", ref, "HEAD").strip()
    except UsageError as error:
        raise UsageError(f"--changed_since={ref}: {error} Fetch it, with its history.") from None
    top = root_of(root)
    listed = git(top, "diff", "--name-only", "--no-renames", "-z", base)
    listed += git(top, "ls-files", "--others", "--exclude-standard", "-z")
    names = [name for name in listed.split("\0") if name and ".lockstep/" not in name]
    return [os.path.relpath(top / name, root) for name in names]


def _listed(root: Path) -> list[str]:
    with contextlib.suppress(UsageError):
        if names := git(root, "ls-files", "--cached", "--others", "--exclude-standard", "-z"):
            return names.split("\0")[:-1]
    return [str(path.relative_to(root)) for path in source_files(root)]


class Dependents:
    """A name is looked up beside the file that uses it, and else at the end of any path. Include
    paths are not known, so that may find too much. A name that a macro computes is missed."""

    def __init__(self, root: Path, deleted_too: Collection[str]) -> None:
        self._files = {*_listed(root), *deleted_too}
        self._by_name: dict[str, list[str]] = {}
        for file in self._files:
            self._by_name.setdefault(posixpath.basename(file), []).append(file)
        self._users: dict[str, set[str]] = {}
        for file in self._files:
            for name, nearby in _names_in(root, file):
                for used in self._find(name, nearby, posixpath.dirname(file)):
                    self._users.setdefault(used, set()).add(file)

    def _find(self, name: str, nearby: bool, folder: str) -> list[str]:
        # Ops.h.inc and Ops.cpp.inc are generated from Ops.td.
        name = (
            name
            if posixpath.basename(name) in self._by_name
            else re.sub(r"\.\w+\.inc$", ".td", name)
        )
        if (beside := posixpath.normpath(posixpath.join(folder, name))) in self._files and nearby:
            return [beside]
        end, namesakes = _rooted(name), self._by_name.get(posixpath.basename(name), ())
        # A tree may be included under its project's name, which no folder in it has.
        found = [file for file in namesakes if _rooted(file).endswith(end)]
        return found or [file for file in namesakes if "/" in file and end.endswith(_rooted(file))]

    def chains(self, changed: str) -> list[list[str]]:
        """For the file itself and each that it reaches: the shortest way there from it."""
        chains, seen = [[changed]], {changed}
        for chain in chains:
            users = sorted(self._users.get(chain[-1], set()) - seen)
            seen.update(users)
            chains += [[*chain, user] for user in users]
        return chains


def _rooted(path: str) -> str:
    return "/" + re.sub(r"^(\.\./)+", "", posixpath.normpath(path))


def _names_in(root: Path, file: str) -> Iterator[tuple[str, bool]]:
    """Each name that it uses, and whether a file beside it of that name is sure to be the one."""
    suffix = PurePosixPath(file).suffix.lower()
    if suffix not in _INCLUDERS and suffix != ".py":
        return
    try:
        if not (root / file).is_file() or (root / file).stat().st_size > MAX_SOURCE_BYTES:
            return
        source = (root / file).read_bytes()
    except OSError:
        return
    if suffix != ".py":
        text = source.decode("utf-8-sig", "replace").replace("\r", "\n")
        yield from ((name.replace("\\", "/"), mark == '"') for mark, name in _INCLUDE.findall(text))
        return
    with (
        contextlib.suppress(SyntaxError, ValueError, RecursionError),
        warnings.catch_warnings(action="ignore"),
    ):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, package = getattr(node, "level", 0), getattr(node, "module", None)
                up = "../" * (level - 1)
                if level and (root / file).parent.joinpath(up, "__init__.py").exists():
                    yield f"{up}__init__.py", True
                for alias in node.names:
                    parts = [*(package.split(".") if package else ()), *alias.name.split(".")]
                    for depth in range(1, len(parts) + 1):
                        stem = up + "/".join(parts[:depth])
                        yield from (
                            (f"{stem}{end}", bool(level)) for end in (".py", "/__init__.py")
                        )
