from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper, parser

import lockstep
from lockstep.backends.registry import BackendSpec, Options
from lockstep.errors import MismatchError, UndecidedError, UsageError
from lockstep.settings import resolve

PROMPT, STEPS, WORDS, WIDTH = [3, 14, 15, 9], 10, 50, 16

DECODER = """
<ir_version: 10, opset_import: ["" : 18]>
main (int64[1, n] input_ids, int64[1, all] attention_mask, int64[1, n] position_ids,
      float[1, 1, past, 16] past_key, float[1, 1, past, 16] past_value)
  => (float[1, n, 50] logits, float[1, 1, all, 16] present_key, float[1, 1, all, 16] present_value)
<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64 step = {1}, float low = {-1e4}>
{
  word = Gather(words, input_ids)
  place = Gather(places, position_ids)
  x = Add(word, place)
  rows = Unsqueeze(x, one)
  key = MatMul(rows, to_key)
  present_key = Concat<axis = 2>(past_key, key)
  present_value = Concat<axis = 2>(past_value, rows)
  turned = Transpose<perm = [0, 1, 3, 2]>(present_key)
  scores = MatMul(rows, turned)
  count = CumSum(attention_mask, step)
  column = Unsqueeze(position_ids, two)
  own = Add(column, step)
  is_before = LessOrEqual(count, own)
  is_real = Cast<to = 9>(attention_mask)
  is_seen = And(is_before, is_real)
  masked = Where(is_seen, scores, low)
  shares = Softmax(masked)
  mixed = MatMul(shares, present_value)
  flat = Squeeze(mixed, one)
  y = Add(flat, x)
  logits = MatMul(y, head)
}
"""


def weights():
    random = np.random.default_rng(0)
    shapes = {
        "words": [WORDS, WIDTH],
        "places": [32, WIDTH],
        "to_key": [WIDTH, WIDTH],
        "head": [WIDTH, WORDS],
    }
    return {name: random.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}


def greedy_tokens(held):
    """With no cache, in plain NumPy."""
    tokens = list(PROMPT)
    for _ in range(STEPS):
        x = held["words"][tokens].astype(float) + held["places"][: len(tokens)]
        shares = np.exp(x @ held["to_key"] @ x[-1])
        tokens.append(int(((shares @ x / shares.sum() + x[-1]) @ held["head"]).argmax()))
    return tokens[len(PROMPT) :]


@pytest.fixture
def save(tmp_path):
    def run(name="model", text=DECODER, **changed):
        model = parser.parse_model(text)
        model.graph.initializer.extend(
            numpy_helper.from_array(x, n) for n, x in (weights() | changed).items()
        )
        onnx.save(model, path := tmp_path / f"{name}.onnx")
        return path

    return run


def plugin(file, **options):
    factory = f"{Path(__file__).parents[1]}/{file}"
    return BackendSpec("bad", factory, options=Options(options)).with_settings(resolve())


def at_step(step, fault):
    return plugin("generation/stepping.py:Stepping", fault=fault, length=len(PROMPT) + step - 1)


def generate(model, *backends, **options):
    return lockstep.compare_generation(model, PROMPT, STEPS, backends=backends or None, **options)


@pytest.mark.parametrize("backend", ["onnxruntime", "iree_llvmcpu"])
def test_an_onnx_decoder_generates_the_greedy_tokens(save, backend):
    result = generate(save(), backend).assert_all_close()
    own = result.backends[backend]
    assert result.tokens == greedy_tokens(weights()) and len(set(result.tokens)) > 2
    assert (own.first_difference, own.top_1_agreement) == (None, 1) and own.kl_divergence < 1e-9
    assert ("padded to 13 tokens" in result.route) == (backend == "iree_llvmcpu")
    assert own.comparison.call.args[0].shape == (1, 13), "All steps are judged in one call."


@pytest.mark.parametrize("step", [1, 6, STEPS])
@pytest.mark.parametrize("fault", ["slight", "cache", "flip", "shape", "nan"])
def test_a_fault_in_one_step_fails_that_step_and_no_other_backend(save, step, fault):
    result = generate(save(), "onnxruntime", at_step(step, fault))
    assert (result.failed, result.undecided) == ({"bad": "mismatch"}, {})
    assert result.backends["bad"].step == step and result.backends["onnxruntime"].comparison.agrees
    assert result.tokens == greedy_tokens(weights())
    with pytest.raises(MismatchError, match=f"FAILS at step {step}: mismatch"):
        result.assert_all_close()


def test_a_wrong_token_is_no_tie(save):
    own = (result := generate(save(), at_step(6, "flip"))).backends["bad"]
    assert (own.first_difference, own.is_tie, own.top_1_agreement) == (6, False, 0.9)
    assert f"step 6: {own.token} for {result.tokens[5]}, not a tie" in str(result)


def test_a_crash_names_its_step(save):
    result = generate(save(), at_step(4, "crash"))
    assert result.failed == {"bad": "crash"} and result.backends["bad"].step == 4


def test_a_fault_that_does_not_come_again_is_no_pass(save):
    result = generate(save(), at_step(5, "once"))
    assert not result and "other logits when they were run again" in result.undecided["bad"]


def test_a_stated_tolerance_judges_every_step(save):
    assert generate(save(), at_step(7, "slight"), rtol=0.01, atol=1e-4).agrees
    assert generate(save(), at_step(7, "slight"), rtol=1e-4, atol=1e-4).backends["bad"].step == 7


def test_the_op_at_fault_is_located(save):
    result = generate(save(), plugin("onnx/spoiled_onnx.py:Scaling", op="Softmax"))
    assert 'this op is at fault\n\n  Softmax "shares"' in str(result.locate())


def test_a_candidate_is_measured_and_judged_by_stated_limits(save):
    coarse = save("coarse", head=np.round(weights()["head"] * 1.5) / np.float32(1.5))
    result = generate(model := save(), candidate=coarse)
    own = result.backends["candidate"]
    assert 0.3 < own.top_1_agreement < 1 and 0.01 < own.kl_divergence < 1 and not own.is_tie
    with pytest.raises(UndecidedError, match="State min_top_k or max_kl"):
        result.assert_all_close()
    assert generate(model, candidate=coarse, min_top_k=0.3, max_kl=1).agrees
    for limits in ({"min_top_k": 0.99}, {"max_kl": 0.01}):
        assert generate(model, candidate=coarse, **limits).failed == {"candidate": "mismatch"}
    broken = save("broken", head=weights()["head"] * np.nan)
    assert "NaN" in str(generate(model, candidate=broken, max_kl=1e6))


def test_two_tokens_with_nearly_one_score_are_a_tie(save):
    head, first = weights()["head"], greedy_tokens(weights())[0]
    twin = (first + 1) % WORDS
    head[:, twin] = head[:, first] * np.float32(1 - 2e-7)
    swapped = head.copy()
    swapped[:, twin] = head[:, first] * np.float32(1.001)
    own = generate(save(head=head), candidate=save("other", head=swapped), max_kl=1).backends[
        "candidate"
    ]
    assert own.first_difference and own.is_tie


def test_a_reference_that_gives_nan_passes_nothing(save):
    broken = save(head=weights()["head"] * np.nan)
    with pytest.raises(UsageError, match="gives NaN or an infinity at step 1"):
        generate(broken, candidate=broken, min_top_k=1)


def test_a_limit_that_would_judge_nothing_is_refused(save):
    with pytest.raises(UsageError, match="A candidate takes min_top_k"):
        generate(save(), candidate=save(), min_top_k=np.float64(0.5), rtol=1e-9)
    with pytest.raises(UsageError, match="are for a candidate"):
        generate(save(), max_kl=0.1)


def test_a_model_that_sees_later_tokens_is_judged_step_by_step(save):
    result = generate(save(text=DECODER.replace("Where(is_seen,", "Where(is_real,")))
    assert result.agrees and "far from one call on all the tokens" in result.route


@pytest.mark.parametrize("prompt", ["A text", [], [[1], [2]], [1.5], [-1], None, [[1], [2, 3]]])
def test_a_prompt_is_one_row_of_tokens(save, prompt):
    with pytest.raises(UsageError, match="The prompt is one row"):
        lockstep.compare_generation(save(), prompt)


def test_what_cannot_generate_is_refused(save):
    for text, message in (
        (DECODER.replace("position_ids", "where"), "It takes: input_ids, attention_mask, where"),
        (DECODER.replace("present_key", "keys"), "no output present_key"),
    ):
        with pytest.raises(UsageError, match=message):
            generate(save(text=text))
    with pytest.raises(UsageError, match="A decoder is a PyTorch module or an"):
        generate(object())
    with pytest.raises(UsageError, match="steps is a number"):
        lockstep.compare_generation(save(), PROMPT, 0)
    with pytest.raises(UsageError, match=r"numpy fails at step 30\..*Gather"):
        lockstep.compare_generation(save(), PROMPT, 40)


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, value in weights().items():
            self.register_buffer(name, torch.from_numpy(value))

    def attend(self, x, positions, values):
        is_seen = torch.arange(len(values)) <= positions[:, None]
        scores = torch.where(is_seen, x @ (values @ self.to_key).T, -1e4)
        return ((scores.softmax(-1) @ values + x) @ self.head)[None]

    def forward(self, tokens):
        x = self.words[tokens[0]] + self.places[: tokens.shape[1]]
        return self.attend(x, torch.arange(len(x)), x)


class Caching(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(32, WIDTH))

    def forward(self, tokens, input_pos):
        self.cache[input_pos] = x = self.words[tokens[0]] + self.places[input_pos]
        return self.attend(x, input_pos, self.cache)


@pytest.mark.parametrize(("kind", "route"), [(Plain, "no cache"), (Caching, "own buffers")])
def test_a_module_generates_the_greedy_tokens(kind, route):
    result = generate(kind().eval(), plugin("pytorch/spoiled_torch.py:Scaling")).assert_all_close()
    assert result.tokens == greedy_tokens(weights()) and route in result.route
    wrong = generate(
        kind().eval(), plugin("pytorch/spoiled_torch.py:Scaling", op="aten.softmax.int")
    )
    assert wrong.failed == {"bad": "mismatch"} and wrong.backends["bad"].step == 1


def test_a_module_is_a_candidate_for_a_file(save):
    result = generate(save(), candidate=Plain().eval(), min_top_k=1).assert_all_close()
    assert result.backends["candidate"].kl_divergence < 1e-9


@pytest.mark.slow
def test_a_transformers_model_generates_what_its_own_generate_does(python):
    pytest.importorskip("transformers")
    code = f"""
import lockstep, torch, transformers
torch.manual_seed(0)
sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
config = transformers.MistralConfig(
    50, **sizes, num_key_value_heads=2, sliding_window=6, initializer_range=0.3, eos_token_id=None
)
model, prompt = transformers.MistralForCausalLM(config).eval(), torch.tensor([{PROMPT}])
result = lockstep.compare_generation(model, prompt, 12, backends=["onnxruntime"])
assert result.tokens == model.generate(prompt, max_new_tokens=12)[0, 4:].tolist(), result.tokens
assert result.assert_all_close().backends["onnxruntime"].comparison.call.args[0].size == 15
config = transformers.BartConfig(50, d_model=16, decoder_layers=1, init_std=0.5, eos_token_id=None)
config.forced_eos_token_id = None
model = transformers.BartForCausalLM(config).eval()
result = lockstep.compare_generation(model, prompt, 4, candidate=model, min_top_k=1)
assert result.tokens == model.generate(prompt, max_new_tokens=4)[0, 4:].tolist(), result.tokens
assert "padded" not in result.route and "far from" not in result.route
"""
    status, output = python("-c", code, USE_TF=0)
    assert status == 0, output
