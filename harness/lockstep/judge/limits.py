"""Every threshold of the referee, with its reason. How much one op may round is in `rules`."""

import math

# What a pass must be worth.

BLUNT = 0.05
"""A check that would also pass a fault of this share of the result proves too little."""

HARMLESS = 1e-5
"""A relative error below this is far below any fault that matters."""

HARMLESS_IN_FLOAT64 = 1e-12
"""The same for float64, which people choose when the eleventh digit matters."""

GROSS_WHOLE, GROSS_VALUE = (0.1, 1e-3), (0.5, 0.05)
"""With no float64 result to go by, these errors are still too large for rounding: of the whole
result, and of one value. The first of each pair is for 16 bits or fewer."""

GROSS_SHARE = 0.05
"""With no float64 result to go by, ties do not explain more than this share of discrete values."""

# Sizes at which the referee changes its method.

FEW_VALUES = 16
"""With fewer, the size of an error says little: by luck alone, honest sums differ tenfold."""

SOME_VALUES = 8
"""This many are enough for an op that is defined by simpler ones, such as a norm of each row."""

LARGE_OUTPUT, LARGE_GRAPH = 100_000, 100
"""The values in a result, and the ops in a call, from which a simulation takes minutes."""

SAMPLED = 4096
"""A median of this many evenly spaced values stands for that of all."""

MAX_STEPS = 300_000
"""The most ops that one run in float64 may take, counting each turn of a loop."""

MAX_AUDIT_BYTES = 16 << 30
"""The intermediates of an audit are kept in temporary files, on two sides."""

PART_BYTES = 384 << 20
"""An audit cuts a call into programs that each return at most this much."""

HELD_WEIGHTS, LARGE_WEIGHT = 1 << 23, 1 << 15
"""In a call whose weights have more values than the first, each that has the second is widened only
for the op that takes it. Only that many values are changed for a repeated run, too."""

MAX_TURNS, FIRST_TURNS = 2000, 2
"""The turns of a loop that an audit follows: at most, and in a loop whose results are right."""

# The check "like the reference".

LIKE_REFERENCE, LIKE_EXACT_REFERENCE, LIKE_LARGE_REFERENCE = 1.5, 4.0, 8.0
"""How many times the reference's error a result may have. Where that error is harmless, kernels
differ by more: IREE's matmul by three times, and a large model on IREE by five."""

LIKE_AUDITED = 1.6
"""The same, against a result whose every op was audited."""

PEAK_MARGIN = 1.5
"""The largest error, and that of the few largest values, vary more than the average error."""

YARDSTICK_ERROR = 0.01
"""A result that is further than this from float64 is no measure for another."""

SPREAD, LARGE_SPREAD = 25, 100
"""In a real kernel's result, the largest error is at most this many times the typical one. A few
rows of a large model's result are far more sensitive than the rest."""

YARDSTICK_EPS = 8
"""A largest error of this many eps is rounding, however small the typical one is."""

REPEATS = 3
"""Runs of the reference that show which values of a large model are sensitive."""

REPEATED_ERROR = 1e-4
"""Those runs help only where the reference's own error is below this, as in float32."""

SIMULATED_FACTOR = 3
"""In 16 bits the reference is a good kernel. So a large result with this many times its error
would fail a slow simulation too."""

# The check "good kernel".

TYPICAL_RUNS, FEW_RUNS = 6, 2
"""Simulated runs of a good kernel: as a rule, and for one sum of a huge tensor. Most of that error
is added to the op's result, in draws of nearly one size, so more runs add little."""

CLOSER_RUNS = 8, 16, 32
"""Among many values, a few runs are bound to be lucky on some. So an op of an audit that is right
but for such values is simulated again: this many times in all, until it passes."""

HUGE_OPERAND, LARGE_OPERAND = 1_000_000, 1 << 18
"""From these sizes a sum gets `FEW_RUNS`, and its error is worked out only once."""

TYPICAL_SHARE = 0.2
"""A good kernel's standard deviation, as a share of a rule's bound for any honest kernel."""

LEAST_SHARE, MOST_RAISED = 0.8, 3
"""A few runs can be lucky on one value. So its deviation is raised to this share of its
neighbours', but by no more than this factor."""

DEVIATIONS = 4
"""Honest rounding stays within this many standard deviations of one figure, such as the slope."""

SCALING_SHARE = 0.85
"""An error is a scaling of the result if one factor explains this much of it."""

OP_SLACK = 1.25
"""How much further than a good kernel one op may be, whose inputs vary less than a program's."""

COARSE_SLACK = 3.0
"""The same for a float32 kernel that approximates coarsely, or that is fused with others."""


def slack(is_wide: bool) -> float:
    """The one of those two that holds for float32 and wider types, or else for 16 bits."""
    return COARSE_SLACK if is_wide else OP_SLACK


def rms_expected(count: int) -> float:
    """The most standard deviations that the RMS of this many honest errors reaches."""
    return 1.35 + 1.5 / math.sqrt(count)


def largest_expected(count: int) -> float:
    """The most standard deviations that any of this many honest errors reaches."""
    return 3.5 + 0.8 * math.sqrt(2 * math.log(max(count, 1)))


# The checks "far off" and "poorest kernel".

WORST_RUNS = 2, 16
"""Simulated runs of the poorest kernels: for a first look, and at most."""

GAIN, GAIN_16_BIT = 4.0, 2.0
"""Their errors are this many times what a rule gives, so that a few runs reach past the worst that
real rounding does."""

POOREST_MARGIN = 2
"""No honest kernel is further off than this many times the furthest of those runs."""

FAR_OFF, FAR_OFF_SHARE = 60.0, 0.25
"""An error this many times the first look's, in this share of the values, needs no audit."""

# Ties.

TIE_DEVIATIONS = 6.0
"""A decision's input may be this many standard deviations from its float64 value."""

TIE_RUNS = 16, 63
"""Runs that tip a call's ties one way or another: for a first look, and at most."""

TIE_SEARCHES, TIE_SEARCH_STEPS = 8, 24
"""How many values those runs may leave for a search, and the halvings of each search."""

# One op of an audit.

COARSE_EPS = 256
"""A float32 or float64 function may be approximated this coarsely over a whole tensor."""

DECOMPOSITION_EPS = 32
"""A decomposition may miss by this many eps, times the root of the matrix's longer side."""

BIAS_EPS = 0.6
"""Rounding to the nearest value scales a result by at most half an eps."""

EVEN_PEAK, EVEN_FLOOR = 8, 0.25
"""Several roundings in one op err evenly: no value by more than this many times the RMS, unless it
is under this share of what the poorest kernel does."""

SHARED_FLOOR = 0.75
"""That share where a channel's values share their error, as channels then differ widely. Honest
batch norms of ResNet-18 in bfloat16 reach 0.53."""

EVEN_RMS = 1 / 3
"""Of many values, those that pass the poorest kernel's furthest are no luck if the RMS is over this
share of it too. Honest 16-bit softmaxes reach 0.17, and one with 3% of noise 0.44."""

SAME_ERROR = 3
"""A sum that is this many times more precise when it runs alone did not cause the error."""

LEEWAY_RMS, LEEWAY_BIAS = 0.55, 0.3
"""Of a quantised op's leeway: the most that the RMS of its errors reaches, and their mean. A kernel
that rounds twice stays below both, and one that always rounds down has a mean of a half."""

SUM_PARTS = 16
"""A long sum is run again in this many parts, each short enough to round by chance alone."""

MAX_CHAIN = 16
"""How many ops back a compiler is taken to fuse: to add up constants, or to skip a rounding."""

MOST_FLUSHED = 0.01
"""The error, relative to a whole result, up to which flushed float16 subnormals are no fault."""

MOST_ANGLE_ERROR = 5e-3
"""In radians. A sine that rounds its angle by more keeps too few digits to be called right."""

# Notes.

NOTED_FACTOR = 8.0
"""A backend whose error is this many times the reference's gets a note."""

WORSE_REFERENCE = 16
"""A reference whose error is this many times the backend's is named as the side that is off."""
