"""ONNX's own node tests, on the reference. docs/evidence/onnx.md gives the reason for each miss."""

import re

from lockstep.sources.opening import import_named

MISSES = (
    r"test_(bernoulli.*|flexattention_(causal_mask|prob_mod|relative_positional|score_mod|soft_cap)"
    r"|sequence_map_.*(?<!expanded)|scan_sum|attention_4d_causal_fp16.*"
    r"|logsoftmax_small_log_probability_.*_expanded.*"
    r"|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True)"
)


def test_the_reference_gives_the_expected_outputs(root):
    script = root / "benchmarks" / "onnx" / "node_tests.py"
    cases, run = import_named(script, "all_cases")(), import_named(script, "on_reference")
    wrong = {case.name: why for case in cases if (why := run(case))}
    assert not {name: why for name, why in wrong.items() if not re.fullmatch(MISSES, name)}
    assert len(cases) > 2000 and len(wrong) <= 0.02 * len(cases)
