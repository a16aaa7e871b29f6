"""The inputs that are generated for a file whose signature says too little."""

import numpy as np
import pytest
from onnxruntime import quantization

import lockstep

random = np.random.default_rng(3)


def normal(*shape):
    return random.standard_normal(shape).astype(np.float32)


def test_sizes_that_the_weights_fix_are_found(write):
    path = write(
        """(float[N, BANDS, FRAMES] x) => (float[N, 6, 150] y) {
        h = Conv<strides = [2], pads = [1, 1]>(x, w) y = Add(h, places) }""",
        w=normal(6, 20, 3),
        places=normal(6, 150),
    )
    result = lockstep.check_model(path)
    assert result.agrees and "as [2, 20, 300] and [3, 20, 300]" in str(result), result


def test_a_second_sample_keeps_to_the_multiples_that_the_model_needs(write):
    path = write(
        """(float[N, 1, H, W] x) => (float[N, 1, H, W] y) <float[4] up = {1, 1, 32, 32}> {
        small = MaxPool<kernel_shape = [32, 32], strides = [32, 32]>(x)
        large = Resize(small, , up)
        y = Sub(x, large) }"""
    )
    result = lockstep.check_model(path)
    assert result.agrees and "as [2, 1, 32, 32] and [3, 1, 64, 32]" in str(result), result


def test_a_state_has_the_batch_that_its_name_says(write):
    path = write("(float[B, 4] x, float[3, B, 4] h) => (float[3, B, 4] y) { y = Add(x, h) }")
    result = lockstep.check_model(path)
    assert result.agrees and "which the model accepts" not in str(result), result


def test_sizes_that_cannot_be_found_are_asked_for(write):
    text = "(float[N, T] x) => (float[7, 1009] y) <int64[2] to = {7, 1009}> { y = Reshape(x, to) }"
    with pytest.raises(lockstep.UsageError, match=r"(?s)rejects the generated inputs.*--shape=x="):
        lockstep.check_model(write(text.replace("[N, T]", "[N, T, 2]")))


@pytest.mark.parametrize(
    "node",
    [
        "y = ReverseSequence(x, lengths)",
        "n = Cast<to = 6>(lengths) y = GRU<hidden_size = 2>(x, w, r, , n)",
    ],
)
def test_lengths_stay_within_their_sequence(write, node):
    text = f"(float[12, 3, 5] x, int64[3] lengths) => (y) {{ {node} }}"
    result = lockstep.check_model(write(text, w=normal(1, 6, 5), r=normal(1, 6, 2)), seed=1)
    assert result.agrees, result


def test_a_fixed_state_fixes_the_batch(write):
    text = "(float[T, B, 5] x, float[1,1,2] h) => (y) { y = GRU<hidden_size=2>(x, w, r, , , h) }"
    result = lockstep.check_model(write(text, w=normal(1, 6, 5), r=normal(1, 6, 2)))
    assert result.agrees and "as [2, 1, 5]" in str(result), result


RATE = """(float[N, 4] x, int64 rate) => (float[N, 4] y) <int64 usual = {16000}> {
    is_usual = Equal(rate, usual) other = Neg(x) own = %s(x) y = Where(is_usual, own, other) }"""


def test_the_value_that_an_input_is_tested_for_is_tried(write):
    model = write(RATE % "Abs")
    assert lockstep.check_model(model).agrees
    result = lockstep.check_model(model, candidate=write(RATE % "Relu", name="wrong"))
    assert result.failed and "a sample with rate=16000" in str(result), result


def test_floats_that_are_cast_to_the_places_of_a_one_hot_reach_every_place(write):
    model = write("""(float[1,64] x) => (float[1,64,9] y)
        <int64 depth = {9}, float[2] ends = {0, 1}> {
        places = Cast<to=7>(x) y = OneHot(places, depth, ends) }""")
    chosen = lockstep.check_model(model).to_json()["inputs"]["predict"]
    assert "0 to 8, the indices of" in str(chosen)


def test_a_float16_copy_that_overflows_only_in_a_range_that_was_tried_is_undecided(write):
    text = """(float[8,32] x) => (float[8,32] y) <float least = {20}> {
        loud = Max(x, least) own = Cast<to=%d>(loud) twice = Mul(own, own) most = Mul(twice, own)
        y = Cast<to=1>(most) }"""
    model, half = write(text % 1), write(text % 10, name="half")
    result = lockstep.check_model(model, candidate=half)
    assert not result.failed and "State the real one" in result.undecided["candidate"], result
    assert lockstep.check_model(model, candidate=half, range="0,255").failed
    assert lockstep.check_model(model, candidate=half, range="0,30").agrees


DECODER = """(float[4,64] x) => (float[12,4,64] y) <int64 turns = {12}, bool on = {1}> {
    last, y = Loop(turns, on, x) <body = step (int64 n, bool go, float[4,64] h) =>
        (bool again, float[4,64] next, float[4,64] out) {
        again = Identity(go) %s out = MatMul(h, w) best = ArgMax<axis=1, keepdims=0>(out)
        next = Gather(table, best) }> }"""


def test_a_decoder_that_a_flipped_tie_leads_astray_is_undecided(write):
    weights, table = normal(64, 1) + 2e-4 * normal(64, 64), normal(64, 64)
    model = write(DECODER % "", w=weights, table=table)
    half = write(DECODER % "w = Cast<to=1>(v)", name="half", v=weights.astype("f2"), table=table)
    result = lockstep.check_model(model, candidate=half)
    assert not result.failed and "chooses inside a loop" in result.undecided["candidate"], result
    assert lockstep.check_model(model, candidate=half, min_snr=20).failed


def test_an_input_that_is_only_multiplied_by_zero_is_no_untested_length(write):
    path = write(
        """(float[N, 4] x, int64 rate) => (float[N, 4] y) <int64 zero = {0}> {
        kept = Mul(rate, zero) shift = Cast<to = 1>(kept) y = Add(x, shift) }"""
    )
    assert lockstep.check_model(path).agrees


DETECTOR = """(float[N, 32] x) => (float[N, 32] y) {
    h = MatMul(x, w) logits = Add(h, b) y = Sigmoid(logits) }"""


def test_a_detector_that_noise_leaves_silent_is_undecided_unless_the_copy_fires(write, tmp_path):
    w, kind = normal(32, 32) / 6, quantization.QuantType.QUInt8
    model = write(DETECTOR, w=w, b=np.float32([-24]))

    def against(bias):
        changed = write(DETECTOR, name=f"at{bias}", w=w, b=np.float32([bias]))
        quantization.quantize_dynamic(changed, path := tmp_path / f"{bias}.onnx", weight_type=kind)
        return lockstep.check_model(model, candidate=path, seed=1)

    assert "below 0.02 on both sides" in against(-12).undecided["candidate"]
    assert against(0).failed
