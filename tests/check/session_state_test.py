"""Variables of a model that is opened from its session graph, on XLA."""

import pytest
import tensorflow as tf
import tf_keras

import lockstep


def assert_state_is_updated(path):
    result = lockstep.check_model(path, backends=["tf_xla"], seed=0)
    assert result.agrees, str(result)
    assert result.session.model.signature_binding("serving_default").program.written


@pytest.mark.slow
def test_a_stateful_lstm_of_keras_2(tmp_path):
    layer = tf_keras.layers.LSTM(3, stateful=True, batch_input_shape=(1, 1, 4))
    tf_keras.Sequential([layer]).save(tmp_path / "m")
    assert_state_is_updated(tmp_path / "m")


@pytest.mark.parametrize("use_resource", [True, False])
def test_a_running_total_of_tf1(tmp_path, use_resource):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, total = v1.placeholder(tf.float32, [2]), v1.Variable([1.0, 2], use_resource=use_resource)
        with tf.control_dependencies([total.assign_add(tf.sin(tf.sin(x)))]):
            y = tf.identity(x) * 2
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"x": x}, {"y": y})
    assert_state_is_updated(tmp_path / "m")
