"""The op corpus as tests."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lockstep.corpus import known
from lockstep.corpus.calls import FUNCTION, inputs_of, model_of
from lockstep.corpus.ops import Case, all_cases
from lockstep.engine.judging import EMPTY_RESULT
from lockstep.testing import flags
from lockstep.testing.case import SavedModelTestCase
from lockstep.testing.declarations import Declaration, expect_failure
from lockstep.testing.proxies import Module

__unittest = True


class OpCorpusTestCase(SavedModelTestCase):
    """A subclass gets a test for each case of the corpus's quick sample, or with `--full_tests`
    for every case. Known failures are strict."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._lockstep_declarations = (Declaration((), None, (), {}),)
        full = flags.settings_at_import(cls._lockstep_file() or Path.cwd() / "_").full_tests
        for case in all_cases():
            if full or case.quick:
                setattr(cls, case.method, _test_of(case))


def _test_of(case: Case) -> Callable[[OpCorpusTestCase], None]:
    def test(self: OpCorpusTestCase) -> None:
        run, name = self._lockstep_run, case.op.name
        assert run
        run.add_model(name, model_of(case.op))
        if case.shape == "empty":
            run.allowed_warnings = {EMPTY_RESULT}
        run.allows_constant_outputs |= not case.quick  # Such as zeros_like, or an edge value.
        Module(run, name).all[FUNCTION](*inputs_of(case)).assert_all_close()

    test.__name__ = case.method
    for backend, entry in known.by_case().get(case.name, {}).items():
        expect_failure(
            [backend], entry.stage, entry.reason, depends_on_hardware=entry.depends_on_hardware
        )(test)
    return test
