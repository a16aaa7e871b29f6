"""A class whose `backends=` leaves nothing to compare with."""

import numpy as np
import pytest
import tensorflow as tf


class Net(tf.Module):
    @tf.function(autograph=False)
    def double(self, x):
        return 2 * x


def body(module, _):
    module.all.double(np.float32([1, 2])).assert_all_close()


@pytest.mark.parametrize(
    ("selected", "reason"),
    [(None, "absent cannot run here"), ("iree_interpreter", "absent is not selected")],
)
def test_it_is_skipped_and_does_not_pass(run_body, selected, reason):
    declare = {"backends": ["absent"]}
    ((_, why),) = run_body(Net, body, selected, declare=declare).result.skipped
    assert reason in why
    assert "proves nothing" in run_body(Net, body, selected, declare=declare, strict=True).text
