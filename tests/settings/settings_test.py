import pytest

from lockstep.backends import registry
from lockstep.errors import UsageError
from lockstep.settings import resolve


def selected(folder, flag=None, variable=""):
    settings = resolve({"target_backends": flag}, folder, {"IREE_TEST_BACKENDS": variable})
    return registry.selected_names(settings)


def test_flag_beats_variable_beats_file_beats_default(tmp_path):
    deep = tmp_path / "a" / "b"
    assert selected(deep) == ("tf", "iree_interpreter")
    (tmp_path / "lockstep.toml").write_text('target_backends = ["tflite"]')
    assert selected(deep) == ("tflite",)
    assert selected(deep, variable="tf_xla") == ("tf_xla",)
    assert selected(deep, " IREE_Vmvx , tf,iree_interpreter,", "tf_xla") == (
        "iree_interpreter",
        "tf",
    )


def test_an_unknown_backend_gets_the_nearest(tmp_path):
    with pytest.raises(UsageError, match=r"IREE_TEST_BACKENDS: .*Did you mean 'iree_vulkan'"):
        selected(tmp_path, variable="tf,iree_vulcan")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    text = 'target_backends = "tf_xla"\r\nartifacts_dir = "out"\r\n'
    (tmp_path / "lockstep.toml").write_bytes(text.encode(encoding))
    settings = resolve({}, tmp_path, {})
    assert (settings.target_backends, settings.artifacts_dir) == (("tf_xla",), tmp_path / "out")


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("target_backend = 'tf'", "Did you mean 'target_backends'"),
        ("backends = ['tf']", "write `target_backends`"),
        ("backend_timeout = -1", "backend_timeout: Expected a number above zero"),
        ("strict = ", "not valid TOML"),
        ("a = " + "[" * 5000, "too deeply"),
        ("[backends.all]\nbase = 'tf'", "as an attribute"),
        ("[backends.x]\nbase = 'iree_lvmcpu'", "Did you mean 'iree_llvmcpu'"),
        ("[backends.x]\nbase = 'y'\n[backends.y]\nbase = 'x'", "form a loop"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_named(tmp_path, text, complaint):
    (tmp_path / "lockstep.toml").write_text(text)
    with pytest.raises(UsageError, match=rf"lockstep\.toml.*{complaint}"):
        registry.spec_of("x", resolve({}, tmp_path, {}))
