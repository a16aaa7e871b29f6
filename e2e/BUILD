load("//harness/bazel:lockstep_test.bzl", "lockstep_test")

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
    name = "simple_arithmetic_test",
    additional_backends = ["iree_llvmcpu"],
)

[
    lockstep_test(name = file[:-len(".py")])
    for file in glob(
        ["*_test.py"],
        exclude = [
            "mobilenet_test.py",
            "multi_worker_test.py",
            "simple_arithmetic_test.py",
        ],
    )
]
