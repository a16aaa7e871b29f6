"""Finds test files, and reads what planning needs from their text, without running them."""

import ast
import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from lockstep.settings.options import BACKENDS_VARIABLE

_NOT_SOURCE = re.compile(r"\..*|__pycache__|node_modules|site-packages|bazel-.*")
# A folder that holds one of these is a virtual environment, a conda one, or a bundle.
_FOREIGN = {"pyvenv.cfg", "conda-meta", "bundle.json"}
_READ_AT_IMPORT = re.compile(
    r"\b(?!TF_CPP_|TF_CONFIG)(?:TF|XLA|JAX|KERAS|OMP|MKL|ONEDNN|DNNL|CUDA)_\w"
)


def source_files(folder: Path) -> Iterator[Path]:
    """The files under a folder, less hidden folders, environments and build outputs."""
    for here, folders, files in os.walk(folder):
        if Path(here) != folder and not _FOREIGN.isdisjoint([*folders, *files]):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not _NOT_SOURCE.fullmatch(name))
        yield from (Path(here, name) for name in sorted(files) if os.path.isfile(Path(here, name)))


def is_test_file(path: Path) -> bool:
    return bool(re.fullmatch(r"[^.].*_test\.py|test_.*\.py", path.name))


@dataclass
class Survey:
    """A guess at a file's backends, from its text and that of the modules beside it that it
    imports. The file itself still chooses when it runs."""

    text: str = ""
    limits: list[list[str] | None] = field(default_factory=list)
    """For each class with modules, its `backends=`, if that is written out."""
    own_selection: str | None = None
    """What the file sets IREE_TEST_BACKENDS to."""

    @property
    def may_choose_others(self) -> bool:
        """Whether it may run on backends that cannot be read from its text."""
        written = sum(limit is not None for limit in self.limits)
        limits = len(re.findall(r"compile_modules\(\s*(?!\w+\s*=)\S|\bbackends\s*=", self.text))
        return limits > written or (BACKENDS_VARIABLE in self.text and not self.own_selection)

    def mentions(self, word: str) -> bool:
        return bool(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", self.text))

    @property
    def may_have_jit(self) -> bool:
        """Whether it may test a `jax.jit` function, or a Keras model on JAX."""
        return self.mentions("jax") and (self.mentions("jit") or self.mentions("KERAS_BACKEND"))

    @property
    def configures_tensorflow(self) -> bool:
        """Whether it may set a variable that TensorFlow reads once, when it is imported."""
        return bool(re.search("environ|putenv", self.text)) and bool(
            _READ_AT_IMPORT.search(self.text)
        )


def survey(file: Path) -> Survey:
    found, files = Survey(), [file]
    for path in files:
        try:
            source = path.read_bytes()
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source)
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            continue  # Its job will report this.
        found.text += source.decode(errors="replace")
        constants = {
            node.targets[0].id: node.value
            for node in tree.body
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
        }
        for node in ast.walk(tree):
            files += [p for p in _imported(node, file.parent) if p not in files]
            if isinstance(node, ast.ClassDef) and path == file:
                found.limits += _limits(node, constants)
            elif isinstance(node, ast.Assign) and isinstance(key := node.targets[0], ast.Subscript):
                if _literal(key.slice) == BACKENDS_VARIABLE and node in tree.body:
                    value = _literal(node.value)
                    found.own_selection = value if isinstance(value, str) else None
    return found


def _imported(node: ast.AST, folder: Path) -> Iterator[Path]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        package = getattr(node, "module", None) or ""
        for name in [package, *(f"{package}.{alias.name}" for alias in node.names)]:
            stem = folder.joinpath(*name.split("."))
            options = Path(f"{stem}.py"), stem / "__init__.py"
            yield from (path for path in options if name and os.path.isfile(path))


def _literal(node: ast.expr) -> object:
    with contextlib.suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return None


def _limits(node: ast.ClassDef, constants: dict[str, ast.expr]) -> list[list[str] | None]:
    calls = [
        call
        for call in node.decorator_list
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("compile_modules")
    ]
    for call in calls:
        for value in [*call.args[:1], *(k.value for k in call.keywords if k.arg == "backends")]:
            names = _literal(constants.get(getattr(value, "id", ""), value))
            if isinstance(names, list | tuple | set) and all(isinstance(n, str) for n in names):
                return [sorted(names) if isinstance(names, set) else list(names)]
    has_tests = any(getattr(item, "name", "").startswith("test") for item in node.body)
    is_case = any(ast.unparse(base).endswith("TestCase") for base in node.bases)
    return [None] if calls or has_tests or is_case else []


def why_tests_were_missed(script: ModuleType) -> str:
    """For a script that has ended: a test class below its main block never came to exist."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, AttributeError, TypeError):
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(Path(vars(script).get("__file__")).read_bytes()).body  # type: ignore[arg-type]
        classes = (node for node in body if isinstance(node, ast.ClassDef))
        starts = [n.lineno for n in body if isinstance(n, ast.If | ast.Expr) and _runs_main(n)]
        for node in (node for node in classes if starts and node.lineno > starts[0]):
            if _limits(node, {}) and node.name not in vars(script):
                return (
                    f"{node.name} (line {node.lineno}) is below the main block of "
                    f"{script.__file__}, so its tests never run. Move that block to the end."
                )
    return ""


def _runs_main(node: ast.AST) -> bool:
    return bool(re.search(r"__name__ == '__main__'|\bmain\(", ast.unparse(node)))
