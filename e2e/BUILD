load("//harness/bazel:lockstep_test.bzl", "lockstep_test")

# The same settings as in lockstep.toml.
SETTINGS = {
    "mobilenet_test": dict(size = "large", tags = ["slow"]),
    "multi_worker_test": dict(clients = 2, private_network = True),
}

[
    lockstep_test(name = file[:-3], **SETTINGS.get(file[:-3], {}))
    for file in glob(["*_test.py"])
]
