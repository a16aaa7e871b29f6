"""The reference against ONNX Runtime, on the attributes and ops that ONNX's node tests leave out.

The two share no code, so agreement is evidence for both. Each case is also audited.
"""

import numpy as np
import pytest

import lockstep

random = np.random.default_rng(0)


def floats(*shape, scale=1.0):
    return (scale * random.standard_normal(shape)).astype(np.float32)


def whole(dtype, *shape, high=None):
    limits = np.iinfo(dtype)
    low, high = (limits.min // 2, limits.max // 2) if high is None else (0, high)
    return random.integers(low, high, shape).astype(dtype)


def case(op, *inputs, **settings):
    return pytest.param(op, inputs, settings, id=op.rpartition(".")[2])


f32, u8, i8, MS = np.float32, np.uint8, np.int8, "com.microsoft."
IMAGE, TOKENS, MASK = floats(2, 4, 9, 8), floats(2, 5, 8), np.int32([[1] * 5, [1, 1, 1, 0, 0]])
STEPS, LENGTHS = whole(u8, 2, 4, 6, 6), np.int32([4, 2])

TURNS = np.cos(floats(12, 8)), np.sin(floats(12, 8))

CASES = [
    case("Conv", IMAGE, floats(6, 2, 3, 2), floats(6), group=2, strides=[2, 1], dilations=[1, 2]),
    case("Conv", IMAGE, floats(8, 1, 3, 3), group=4, auto_pad="SAME_LOWER", strides=[2, 2]),
    case("Conv", TOKENS, floats(3, 5, 4), pads=[3, 0]),
    case(
        "ConvTranspose",
        IMAGE,
        floats(4, 3, 3, 3),
        floats(6),
        group=2,
        strides=[2, 3],
        pads=[1, 0, 0, 2],
        output_padding=[1, 0],
    ),
    case("ConvTranspose", IMAGE, floats(4, 2, 3, 3), strides=[2, 2], auto_pad="SAME_LOWER"),
    case("MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 1, 1], ceil_mode=1),
    case("AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
    case("AveragePool", IMAGE, kernel_shape=[2, 3], auto_pad="SAME_UPPER", count_include_pad=1),
    case("LRN", IMAGE, size=3, alpha=0.5),
    case("Softmax", IMAGE, opset=11),
    case("LogSoftmax", IMAGE, axis=1),
    case("Hardmax", IMAGE, opset=11, axis=2),
    case("Unsqueeze", TOKENS, opset=11, axes=[3, 0]),
    case("Upsample", IMAGE, f32([1, 1, 2, 3]), opset=9),
    case("Resize", IMAGE, f32([1, 1, 2, 2]), opset=10, mode="linear"),
    case("Resize", IMAGE, None, f32([1, 1, 1.7, 0.6]), mode="cubic"),
    case("Pad", IMAGE, opset=10, pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
    case("Slice", IMAGE, opset=9, starts=[1], ends=[-1], axes=[2]),
    case("Slice", IMAGE, [-100], [-200], [2], [-1]),
    case("Resize", floats(1, 1, 10, 10), None, f32([1, 1, 0.7, 1.3])),
    case("Resize", floats(1, 1, 10, 10), None, f32([1, 1, 0.7, 1.3]), mode="linear"),
    case("Resize", IMAGE, f32([1, 1, 0.6, 0.7]), opset=10),
    case(
        "Resize",
        IMAGE,
        f32([]),
        f32([1, 1, 2, 1.5]),
        opset=11,
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    ),
    case("MaxPool", IMAGE, kernel_shape=[2, 2], pads=[1, 0, 0, 1], outputs=2),
    case("MaxPool", IMAGE, kernel_shape=[2, 3], storage_order=1, outputs=2),
    case("RoiAlign", IMAGE, f32([[1, 1, 6, 5]]), [1], opset=10, output_height=2),
    case("Clip", f32([np.inf, -3]), f32(0)),
    case("Range", f32(0), f32(0.3), f32(0.1)),
    case("OneHot", [1, 2], [3], f32([0, 1])),
    case("Cast", f32([1, 0.25, np.nan]), to=8),
    case("Softsign", f32(2)),
    case("ai.onnx.ml.Scaler", [[1, 2]], offset=[0.5, 1.5], scale=[0.3, 0.1]),
    case("ai.onnx.ml.Normalizer", f32([-2, 1]), norm="MAX"),
    case("TopK", IMAGE, [2], outputs=2, axis=1, largest=0),
    case("ArgMax", IMAGE, axis=2),
    case("Gemm", floats(3, 70), floats(5, 70), floats(5), transB=1, alpha=0.3, beta=2.0),
    case("InstanceNormalization", IMAGE, floats(4), floats(4)),
    case("LayerNormalization", IMAGE, floats(9, 8), floats(9, 8), axis=2, outputs=3),
    case("LpNormalization", TOKENS),
    case("ReduceLogSumExp", 100 * TOKENS, opset=13, axes=[1], keepdims=0),
    case(
        "LSTM",
        floats(4, 2, 3),
        floats(2, 20, 3),
        floats(2, 20, 5),
        floats(2, 40),
        LENGTHS,
        floats(2, 2, 5),
        floats(2, 2, 5),
        floats(2, 15),
        hidden_size=5,
        direction="bidirectional",
        outputs=3,
    ),
    case(
        "GRU",
        floats(4, 2, 3),
        floats(1, 15, 3),
        floats(1, 15, 5),
        floats(1, 30),
        LENGTHS,
        hidden_size=5,
        direction="reverse",
        linear_before_reset=1,
        outputs=2,
    ),
    case(
        "GRU",
        floats(4, 2, 3),
        floats(1, 15, 3),
        floats(1, 15, 5),
        floats(1, 30),
        hidden_size=5,
        outputs=["", "last"],
    ),
    case(
        "RNN",
        floats(4, 2, 3),
        floats(1, 5, 3),
        floats(1, 5, 5),
        hidden_size=5,
        activations=["Relu"],
        clip=1.5,
        outputs=2,
    ),
    case("QuantizeLinear", IMAGE, f32([0.02, 0.03, 0.01, 0.5]), i8([0, 3, -5, 0])),
    case("DynamicQuantizeLinear", IMAGE, outputs=3),
    case(
        "QLinearConv",
        STEPS,
        f32(0.1),
        u8(7),
        whole(i8, 3, 4, 3, 3),
        f32([0.01, 0.02, 0.03]),
        i8([0] * 3),
        f32(1.3),
        u8(120),
        np.int32([5, -900, 40]),
    ),
    case("SimplifiedLayerNormalization", TOKENS, floats(8), epsilon=0.1),
    case(
        MS + "SkipLayerNormalization",
        TOKENS,
        floats(2, 5, 8),
        floats(8),
        floats(8),
        floats(8),
        outputs=["y", "", "", "sum"],
    ),
    case(
        MS + "SkipSimplifiedLayerNormalization",
        TOKENS,
        floats(2, 5, 8),
        floats(8),
        floats(8),
        epsilon=0.1,
    ),
    case(
        MS + "EmbedLayerNormalization",
        whole(np.int32, 2, 5, high=11),
        MASK,
        floats(11, 8),
        floats(9, 8),
        floats(2, 8),
        floats(8),
        floats(8),
        MASK,
        outputs=2,
    ),
    case(MS + "Attention", TOKENS, floats(8, 24, scale=0.3), floats(24), MASK, num_heads=2),
    case(MS + "Attention", TOKENS, floats(8, 24, scale=0.3), floats(24), LENGTHS, num_heads=4),
    case(
        MS + "Attention",
        TOKENS,
        floats(8, 24, scale=0.3),
        floats(24),
        None,
        floats(2, 2, 2, 3, 4),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    case(
        MS + "MultiHeadAttention",
        TOKENS,
        floats(2, 5, 8),
        floats(2, 5, 8),
        floats(24),
        MASK,
        floats(2, 2, 5, 5),
        num_heads=2,
        scale=0.2,
    ),
    case(
        MS + "MultiHeadAttention",
        TOKENS,
        floats(2, 5, 8),
        floats(2, 5, 8),
        None,
        None,
        None,
        floats(2, 2, 3, 4),
        floats(2, 2, 3, 4),
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    case(MS + "BiasGelu", TOKENS, floats(8)),
    case(MS + "FastGelu", TOKENS, floats(8)),
    case(MS + "Gelu", 3 * TOKENS),
    case(MS + "QuickGelu", TOKENS),
    case(MS + "FusedMatMul", TOKENS, floats(2, 5, 3), transA=1, alpha=0.5),
    case(
        MS + "FusedGemm",
        floats(3, 7),
        floats(7, 5),
        floats(5),
        activation="LeakyRelu",
        activation_alpha=0.2,
    ),
    case(
        MS + "FusedConv",
        IMAGE,
        floats(3, 4, 2, 2),
        floats(3),
        activation="Clip",
        activation_params=[0.0, 2.0],
    ),
    case(
        MS + "MatMulNBits",
        floats(2, 40),
        whole(u8, 6, 3, 8, high=256),
        floats(6, 3),
        whole(u8, 6, 2, high=256),
        K=40,
        N=6,
        bits=4,
        block_size=16,
    ),
    case(
        MS + "MatMulNBits",
        floats(2, 32),
        whole(u8, 6, 2, 8, high=256),
        floats(6, 2),
        K=32,
        N=6,
        bits=4,
        block_size=16,
    ),
    case(
        MS + "DynamicQuantizeMatMul", TOKENS, whole(i8, 8, 3), f32([0.1, 0.2, 0.3]), None, floats(3)
    ),
    case(MS + "MatMulIntegerToFloat", whole(u8, 5, 8), whole(i8, 8, 3), f32(0.1), f32(0.2), u8(9)),
    case(
        MS + "QGemm",
        whole(u8, 5, 8),
        f32(0.1),
        u8(9),
        whole(i8, 3, 8),
        f32(0.02),
        i8(0),
        np.int32([1, 2, 3]),
        f32(0.37),
        u8(99),
        transB=1,
    ),
    case(
        MS + "QLinearAdd",
        STEPS,
        f32(0.11),
        u8(7),
        STEPS[::-1],
        f32(0.23),
        u8(99),
        f32(0.37),
        u8(60),
    ),
    case(
        MS + "QLinearMul", STEPS, f32(0.11), u8(7), STEPS[::-1], f32(0.23), u8(99), f32(3.7), u8(60)
    ),
    case(
        MS + "QLinearGlobalAveragePool", STEPS, f32(0.11), u8(7), f32(0.07), u8(60), channels_last=0
    ),
    *(
        case(MS + f"QLinear{name}", STEPS, f32(0.03), u8(99), f32(0.007), u8(6), **attrs)
        for name, attrs in (
            ("Sigmoid", {}),
            ("LeakyRelu", {"alpha": 0.2}),
            ("GlobalAveragePool", {"channels_last": 1}),
        )
    ),
    case(
        MS + "QLinearConcat",
        f32(0.2),
        u8(9),
        STEPS,
        f32(0.11),
        u8(7),
        STEPS,
        f32(0.23),
        u8(99),
        axis=1,
        fed=3,
    ),
    *(
        case(MS + "RotaryEmbedding", floats(*shape), np.int64(places), *TURNS, **attrs)
        for shape, places, attrs in (
            ((2, 3, 32), [4], {}),
            ((2, 2, 3, 16), [[0, 1, 2], [5, 3, 9]], {"interleaved": 1}),
            ((1, 3, 64), [[0, 1, 2]], {"num_heads": 2, "rotary_embedding_dim": 16}),
        )
    ),
    *(
        case(
            MS + "GroupQueryAttention",
            *(floats(len(lengths), count, 16 * heads) for heads in (4, 2, 2)),
            *(floats(len(lengths), 2, past, 16) for _ in "kv"),
            np.int32(lengths),
            np.int32(max(lengths) + 1),
            *(TURNS if "do_rotary" in attrs else ()),
            outputs=3,
            num_heads=4,
            kv_num_heads=2,
            **attrs,
        )
        for count, past, lengths, attrs in (
            (5, 0, [4, 4], {}),
            (1, 6, [6, 3], {"do_rotary": 1}),
            (3, 4, [6], {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0}),
            (6, 0, [5], {"local_window_size": 3}),
        )
    ),
    case(
        MS + "GatherBlockQuantized",
        np.arange(160, dtype="u1").reshape(5, 32),
        np.int64([[4, 1]]),
        floats(5, 2),
        block_size=32,
        fed=2,
    ),
    case(
        MS + "QAttention",
        np.arange(96, dtype="u1").reshape(2, 6, 8),
        (np.arange(192) * 7).astype("u1").reshape(8, 24),
        floats(24),
        *(f32(0.02), f32(0.003), np.int32([6, 4]), u8(40), u8(128)),
        num_heads=2,
    ),
    case(
        MS + "MatMulNBits",
        floats(40, 64),
        (np.arange(768) * 37).astype("u1").reshape(24, 2, 16),
        floats(48),
        **{"K": 64, "N": 24, "bits": 4, "block_size": 32, "accuracy_level": 4},
    ),
]


@pytest.mark.parametrize(("op", "inputs", "settings"), CASES)
def test_an_op_agrees_with_onnx_runtime(one_node, op, inputs, settings):
    path, args = one_node(op, inputs, **settings)
    result = lockstep.compare_backends(lockstep.load_model(path), *args, audit=True)
    assert list(result.verdicts) == ["onnxruntime"] and result.agrees, result


def test_a_scores_map_is_compared_by_label(write):
    path = write("""(float[N, 3] x) => (seq(map(int64, float)) y) {
        p = Softmax(x)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 2, 5]>(p) }""")
    result = lockstep.compare_backends(
        lockstep.load_model(path), np.log(f32([[5, 3, 2]])), audit=True
    )
    assert result.agrees, result
    np.testing.assert_allclose(result.outputs["onnxruntime"]["y"], [[0.3, 0.2, 0.5]], 1e-6)


def test_strings_and_sequences_pass_through(write):
    path = write(
        """(string[2] s, float[4] x) => (string[2] t, float[2] y)
        <int64 one = {1}, int64 two = {2}> {
        t = StringConcat(s, s)
        parts = SplitToSequence(x, two)
        last = SequenceAt(parts, one)
        y = Exp(last) }""",
        opset=20,
    )
    text = np.array([b"a", "é".encode()], object)
    result = lockstep.compare_backends(lockstep.load_model(path), text, floats(4), audit=True)
    assert result.agrees and result.outputs["numpy"]["t"].tolist() == [b"aa", "éé".encode()], result


@pytest.mark.xfail(
    strict=True,
    raises=lockstep.MismatchError,
    reason="ONNX Runtime 1.32 pads for the window without its dilation.",
)
def test_an_average_pool_with_dilations_keeps_the_size(one_node):
    path, args = one_node(
        "AveragePool", [floats(1, 1, 6)], 19, kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER"
    )
    lockstep.compare_backends(lockstep.load_model(path), *args).assert_all_close()


@pytest.mark.parametrize("op", ["Erf", "Gelu"])
def test_openvinos_coarse_erf_is_no_fault(one_node, op):
    path, args = one_node(op, [floats(3000, scale=0.5)], 20)
    result = lockstep.compare_backends(
        lockstep.load_model(path), *args, backends=["openvino"], audit=True
    )
    assert result.agrees, result


def test_a_tie_inside_an_op_may_be_tipped_by_the_reference(one_node):
    """-2.5 is halfway between two steps. The reference takes one, and OpenVINO the other."""
    path, args = one_node("DynamicQuantizeLinear", [f32([0, 2, -3, -2.5, 1.34, 0.5])], outputs=3)
    result = lockstep.compare_backends(
        lockstep.load_model(path), *args, backends=["openvino"], audit=True
    )
    assert result.agrees, result


def test_a_sequence_is_passed_as_a_stack_and_compared_with_its_shapes(write, cli):
    text = """(seq(float[2]) xs) => (seq(float[N]) ys) <int64[2] sizes = {%s}> {
        joined = ConcatFromSequence<axis = 0>(xs)
        ys = SplitToSequence(joined, sizes) }"""
    path = write(text % "1, 5")
    result = lockstep.compare_backends(lockstep.load_model(path), x := floats(3, 2), audit=True)
    assert result.agrees, result
    own = result.outputs["onnxruntime"]
    assert own["ys (shapes)"].tolist() == [1, 5] and (own["ys"] == x.ravel()).all()
    code, output, _ = cli(
        "check", path, "--candidate", write(text % "2, 4", name="b"), "--shape=3,2"
    )
    assert code == 1 and "ys (shapes)" in output


def test_an_op_that_only_the_runtime_has_cannot_pass_on_that_runtime(write, cli):
    text = """(float[N, 8] x) => (float[N, 8] y) <float k = {%s}> {
        h = Mul(x, k)
        y = com.microsoft.Trilu(h) }"""
    code, output, _ = cli("check", path := write(text % 2))
    assert code == 3 and "no kernel for com.microsoft.Trilu" in output, output
    assert cli("check", path, "--candidate", write(text % 2, name="same"))[0] == 0
    assert cli("check", path, "--candidate", write(text % 2.01, name="other"))[0] == 1
