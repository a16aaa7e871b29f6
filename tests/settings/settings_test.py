import pytest

from lockstep.backends import registry
from lockstep.errors import UsageError
from lockstep.settings import dump_config, resolve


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
        ("backend_timeout = " + "9" * 5000, "digits. Shorten it"),
        ("artifacts_dir = 0x" + "f" * 5000, "digits. Shorten it"),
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


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("[[tolerances]]\nrtoll = 0.1", "Did you mean 'rtol'"),
        ("[[tolerances]]\nrtol = -1", "rtol must be a finite number"),
        ("[[tolerances]]\nrtol = 0.1\nbackend = 'tflit'", "Did you mean 'tflite'"),
        ("[backends.x]\nbase = 'y'\n[backends.y]\nbase = 'x'", "form a loop: x -> y -> x"),
        ("[backends.x]\nbase = 'iree_lvmcpu'", "Did you mean 'iree_llvmcpu'"),
    ],
)
def test_listing_jobs_checks_what_no_job_uses(cli, tmp_path, text, complaint):
    (tmp_path / "lockstep.toml").write_text(text)
    (tmp_path / "a_test.py").touch()
    code, _, errors = cli("test", "--list", tmp_path)
    assert code == 2
    assert "lockstep.toml" in errors and complaint in errors


@pytest.mark.parametrize(
    "entry, complaint",
    [
        ('"iteration": ' + "9" * 5000, "digits. Shorten it"),
        ('"kernels": ["a{99999999999}"]', "no op name or regex"),
        ('"kernels": ["a{' + "9" * 5000 + '}"]', "no op name or regex"),
        ('"kernels": ["' + "(" * 5000 + '"]', "no op name or regex"),
        ('"kernels": ' + "[" * 100_000, "too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_dump_config_is_named(tmp_path, entry, complaint):
    (tmp_path / "dump.json").write_text(f'{{"path": "dump", {entry}}}')
    with pytest.raises(UsageError, match=rf"dump\.json.*{complaint}"):
        dump_config.load(tmp_path / "dump.json")


def test_reading_settings_does_not_import_numpy(python):
    code = "import sys, lockstep.settings.dump_config; sys.exit('numpy' in sys.modules)"
    assert python("-c", code) == (0, "")
