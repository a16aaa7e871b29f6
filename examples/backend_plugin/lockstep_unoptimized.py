"""A backend in a package of its own: TensorFlow with its graph optimizer switched off."""

from lockstep.backends import Backend, Executable, Info


class Unoptimized(Backend):
    form = "saved_model"

    def probe(self):
        import tensorflow as tf

        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
        return Info(version=f"TensorFlow {tf.__version__}", device="CPU")

    def compile(self, program):
        return Loaded(program)


class Loaded(Executable):
    def __init__(self, program):
        import tensorflow as tf

        self.model = tf.saved_model.load(str(program.saved_model))
        self.count = len(program.outputs)

    def run(self, inputs):
        results = self.model.call(*inputs)
        return [results[f"output_{index}"].numpy() for index in range(self.count)]
