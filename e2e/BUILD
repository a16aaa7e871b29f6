load("//harness/bazel:lockstep_test.bzl", "lockstep_test")

lockstep_test(
    name = "backend_bugs_test",
    tags = ["slow"],
)

lockstep_test(
    name = "mobilenet_test",
    size = "large",
    tags = ["slow"],
)

lockstep_test(
    name = "multi_worker_test",
    clients = 2,
    private_network = True,
)

lockstep_test(
    name = "ops_test",
    shard_count = 2,
)

lockstep_test(
    name = "simple_arithmetic_test",
    additional_backends = ["iree_llvmcpu"],
)

[
    lockstep_test(name = file[:-len(".py")])
    for file in glob(
        ["*_test.py"],
        exclude = [
            "backend_bugs_test.py",
            "mobilenet_test.py",
            "multi_worker_test.py",
            "ops_test.py",
            "simple_arithmetic_test.py",
        ],
    )
]
