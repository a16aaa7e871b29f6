"""Runs a Lockstep test file under Bazel, with no other rule set. See docs/guides/bazel.md."""

_LAUNCHER = """#!/bin/sh
python=${{PYTHON_BIN:-{python}}}
if ! "$python" -c 'import lockstep.errors' 2>/dev/null; then
  echo "lockstep: $python cannot import Lockstep." >&2
  echo "Set PYTHON_BIN to the absolute path of a Python that has it." >&2
  exit 2
fi
exec "$python" -P -m lockstep.cli.bazel {target} "$@"
"""

# Python's environment holds the compiler, and Bazel does not track it. So a pass must not be
# reused, and the sandbox, which hides all of /tmp, must not hide it.
_OUTSIDE_BAZEL = ["external", "no-sandbox"]

_TIMEOUTS = [("short", 60), ("moderate", 300), ("long", 900)]

def _quote(text):
    return "'" + text.replace("'", "'\\''") + "'"

def _lockstep_test_impl(ctx):
    target = ctx.actions.declare_file(ctx.label.name + ".json")
    ctx.actions.write(target, json.encode({
        "backend": ctx.attr.backend,
        "file": ctx.file.main.short_path,
        "label": str(ctx.label).lstrip("@"),
        "table": json.decode(ctx.attr.table),
    }))
    python = ctx.var.get("PYTHON_BIN") or ctx.configuration.default_shell_env.get("PYTHON_BIN")
    launcher = ctx.actions.declare_file(ctx.label.name + ".sh")
    script = _LAUNCHER.format(python = _quote(python or "python3"), target = _quote(target.short_path))
    ctx.actions.write(launcher, script, is_executable = True)
    runfiles = ctx.runfiles([target, ctx.file.main] + ctx.files.srcs + ctx.files.data)
    runfiles = runfiles.merge_all([item[DefaultInfo].default_runfiles for item in ctx.attr.data])
    inherited = [name for name in ("PYTHON_BIN", "IREE_TEST_BACKENDS") if name not in ctx.configuration.test_env]
    return [
        DefaultInfo(executable = launcher, runfiles = runfiles),
        RunEnvironmentInfo(inherited_environment = inherited),
    ]

_lockstep_test = rule(
    implementation = _lockstep_test_impl,
    test = True,
    attrs = {
        "backend": attr.string(),
        "data": attr.label_list(allow_files = True),
        "main": attr.label(allow_single_file = [".py"], mandatory = True),
        "srcs": attr.label_list(allow_files = True),
        "table": attr.string(),
    },
)

def _on(value, backend):
    return value.get(backend, value.get("default")) if type(value) == "dict" else value

def _words(value):
    return [value] if type(value) == "string" else list(value or [])

def _timeout(value):
    """Bazel has four timeouts. A number of seconds gets the first that is long enough."""
    if type(value) not in ("int", "float"):
        return value
    return ([name for name, seconds in _TIMEOUTS if value <= seconds] + ["eternal"])[0]

def _is_disabled(backend, disable, enable):
    named = []
    for item in disable if type(disable) == "list" else [disable or []]:
        named += [item["backend"]] if type(item) == "dict" and "backend" in item else _words(item)
    return (backend in named or "all" in named) and backend not in _words(enable)

def lockstep_test(
        name,
        srcs = None,
        main = None,
        data = [],
        deps = [],
        additional_backends = [],
        disable = None,
        enable = None,
        shard_count = None,
        env = None,
        args = None,
        tags = None,
        timeout = None,
        size = "medium",
        clients = None,
        private_network = None,
        **kwargs):
    """Makes `name`, which runs on the selected backends, and `name_BACKEND` for each additional one.

    Args:
      name: The bare target.
      srcs: The test file, and the modules beside it that it imports. Default: `name`.py.
      main: The file to run. Default: `name`.py, or the first of `srcs`.
      data: Other files that the test reads. The package's lockstep.toml is added.
      deps: The same as `data`.
      additional_backends: As in lockstep.toml.
      disable: As in lockstep.toml. A disabled additional backend gets no target.
      enable: As in lockstep.toml.
      shard_count: As in lockstep.toml. The bare target takes the `default` of a table.
      env: As in lockstep.toml.
      args: As in lockstep.toml.
      tags: As `shard_count`.
      timeout: As `shard_count`.
      size: Bazel's.
      clients: As in lockstep.toml.
      private_network: As in lockstep.toml.
      **kwargs: For each target, such as `visibility`.
    """
    main = main or (srcs[0] if srcs and name + ".py" not in srcs else name + ".py")
    settings = {
        "additional_backends": additional_backends,
        "args": args,
        "clients": clients,
        "disable": disable,
        "enable": enable,
        "env": env,
        "private_network": private_network,
        "shard_count": shard_count,
        "timeout": timeout,
    }
    table = json.encode({key: value for key, value in settings.items() if value != None})
    config = [file for file in native.glob(["lockstep.toml"], allow_empty = True) if file not in data]
    for backend in [""] + [b for b in additional_backends if not _is_disabled(b, disable, enable)]:
        own = _words(tags.get("default")) + _words(tags.get(backend)) if type(tags) == "dict" else _words(tags)
        own += [backend] if backend else []
        if (clients or 1) > 1 or "distributed" in own:
            own += ["distributed", "exclusive", "manual"]
        _lockstep_test(
            name = name + "_" + backend if backend else name,
            main = main,
            srcs = srcs or [],
            data = data + deps + config,
            backend = backend,
            table = table,
            size = size,
            timeout = _timeout(_on(timeout, backend)),
            shard_count = _on(shard_count, backend),
            tags = depset(own + _OUTSIDE_BAZEL).to_list(),
            **kwargs
        )
