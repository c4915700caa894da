"""Horovod's interface for Keras, on real TensorFlow in an environment of its own."""

import json

import numpy as np
import pytest

from environments import environment
from harness import free_port

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]

PRELUDE = """
    import contextlib, json
    import keras, numpy as np, tensorflow as tf
    import meshkit
    import meshkit.compat.horovod.keras as hvd

    hvd.init()
    rank, size = hvd.rank(), hvd.size()
    random = np.random.default_rng(0)
    x, y = random.normal(size=(48, 5)).astype("float32"), random.integers(3, size=48)

    def network(seed, built=True, **options):
        keras.utils.set_random_seed(seed)
        layers = [keras.layers.Dense(8, "tanh", **options), keras.layers.Dense(3, "softmax")]
        return keras.Sequential([keras.Input((5,))] * built + layers)

    def flat(variables):
        return np.concatenate([np.ravel(variable.numpy()) for variable in variables]).tolist()

    def fit(model, optimizer, *callbacks, epochs=1, **options):
        if optimizer:
            model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
        shard = {"x": x[rank::size], "y": y[rank::size], "batch_size": 12 // size}
        return model.fit(**shard, epochs=epochs, shuffle=False, verbose=0, callbacks=list(callbacks)).history

    def same_everywhere(value):
        return all(other == value for other in hvd.allgather_object(value))

    @contextlib.contextmanager
    def raises(kind, words):
        try:
            yield
        except kind as error:
            assert words in str(error), error
        else:
            raise AssertionError(f"no error about {words}")
"""


def run(lab, size, text):
    """Starts the ranks with the variables of horovodrun, and returns what they print."""
    command = [environment("keras", "tensorflow-cpu", "keras>=3") / "python", lab.script(PRELUDE + text)]
    launch = {"HOROVOD_SIZE": size, "HOROVOD_LOCAL_SIZE": size, "HOROVOD_GLOO_RENDEZVOUS_PORT": free_port()}
    launch["KERAS_HOME"] = lab.directory
    ranks = [lab.start(command, HOROVOD_RANK=rank, HOROVOD_LOCAL_RANK=rank, **launch) for rank in range(size)]
    return [rank.succeed(300) for rank in ranks]


@pytest.mark.parametrize("size", [2, 3])
def test_a_usual_script_ends_with_the_weights_of_one_process(lab, size):
    text = """
    model = network(seed=rank)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.3, momentum=0.9, global_clipnorm=0.5))
    history = fit(
        model,
        optimizer,
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(initial_lr=0.3, warmup_epochs=2),
        epochs=3,
    )
    assert not model.run_eagerly
    distributed = [*flat(model.weights), *history["loss"], *history["accuracy"]]

    # One process, by hand: with corrected momentum, the velocity holds no learning rate.
    model = network(seed=0)
    velocities, losses, hits = [0] * 4, [], []
    for step in range(12):
        rate = 0.3 * (1 + (size - 1) * min(1, (step + 1) / 8)) / size
        rows = slice(step % 4 * 12, step % 4 * 12 + 12)
        with tf.GradientTape() as tape:
            predicted = model(x[rows])
            losses.append(tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y[rows], predicted)))
        hits.append(np.mean(np.argmax(predicted, 1) == y[rows]))
        gradients, _ = tf.clip_by_global_norm(tape.gradient(losses[-1], model.weights), 0.5)
        velocities = [0.9 * velocity + gradient for velocity, gradient in zip(velocities, gradients)]
        for weight, velocity in zip(model.weights, velocities):
            weight.assign_sub(rate * velocity)
    alone = flat(model.weights) + np.reshape([losses, hits], (6, 4)).mean(1).tolist()
    print(json.dumps([distributed, alone]))
    """
    results = [json.loads(output) for output in run(lab, size, text)]
    assert results == [results[0]] * size
    np.testing.assert_allclose(*results[0], atol=1e-5)


def test_collectives_eagerly_and_in_a_graph(lab):
    text = """
    def calls(value):
        return [
            hvd.allreduce(value),
            hvd.allreduce(value, average=False, prescale_factor=2, postscale_factor=5),
            hvd.allreduce(tf.cast(value, tf.int32), op=hvd.Max),
            tf.cast(hvd.allreduce(tf.cast(value, tf.bfloat16)), tf.float32),
            hvd.allgather(value[: rank + 1]),
            hvd.broadcast(value, 1),
        ]

    expected = [[1.5, 3], [30, 60], [2, 4], [1.5, 3], [1, 2, 4], [2, 4]]
    for function in (calls, tf.function(calls)):
        assert [t.numpy().tolist() for t in function(tf.constant([1.0, 2.0]) * (rank + 1))] == expected
    assert hvd.allreduce(rank + 0.5).numpy() == 1 and hvd.broadcast(rank + 7, 0).numpy() == 7
    assert hvd.allreduce(0.1, compression=hvd.Compression.fp16).numpy() == np.float32(np.float16(0.1))

    for call in (hvd.allreduce, hvd.allgather, lambda value: hvd.broadcast(value, 0)):
        with raises(meshkit.MismatchError, "shape"):
            call(np.zeros((2, 2 + rank)))
        with raises(meshkit.MismatchError, "float64"):
            call(np.zeros(2, ["float32", "float64"][rank]))
    with raises(meshkit.MismatchError, "root=1"):
        hvd.broadcast(1, rank)
    with raises(tf.errors.OpError, "MismatchError"):
        tf.function(hvd.allreduce)(tf.zeros(2 + rank))

    hvd.shutdown()
    hvd.init()
    print(int(hvd.allreduce(1, op=hvd.Sum)))
    """
    assert run(lab, 2, text) == ["2\n"] * 2


def test_models_that_are_unbuilt_resumed_or_in_mixed_precision(lab):
    text = """
    Broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback

    def state(model):
        return flat(model.weights + model.optimizer.variables)

    model = network(seed=rank, built=False)
    schedule = hvd.callbacks.LearningRateScheduleCallback(0.01, 0.5, start_epoch=1, end_epoch=3)
    history = fit(model, hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), Broadcast(0), schedule, epochs=4)
    np.testing.assert_allclose(history["lr"], [0.1, 0.01, 0.005, 0.005], rtol=1e-6)
    assert same_everywhere(state(model))

    if rank == 0:
        model.save("model.keras")
        assert type(keras.models.load_model("model.keras").optimizer) is keras.optimizers.Adam
        resumed = hvd.load_model("model.keras")
    else:
        resumed = network(seed=5)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(1.0))
        resumed.compile(optimizer, "sparse_categorical_crossentropy")
    fit(resumed, None, Broadcast(0))
    fit(model, None)
    np.testing.assert_allclose(state(resumed), state(model), atol=1e-6)

    model = network(seed=rank)
    accumulating = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))
    fit(model, accumulating, Broadcast(0), jit_compile=True)
    assert same_everywhere(state(model)) and flat(model.weights) != flat(network(seed=0).weights)

    keras.mixed_precision.set_global_policy("mixed_float16")
    with raises(ValueError, "Put it inside"):
        fit(network(seed=0), hvd.DistributedOptimizer(keras.optimizers.SGD()))
    model = network(seed=0)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 64.0))
    x[1] = np.inf  # in one batch of one rank
    fit(model, optimizer)
    assert same_everywhere(state(model)) and np.isfinite(state(model)).all()
    print(float(optimizer.dynamic_scale), int(optimizer.inner_optimizer.iterations))
    """
    assert run(lab, 2, text) == ["32.0 3\n"] * 2


def test_what_is_left_out_says_so(lab):
    text = """
    SGD = keras.optimizers.SGD
    for options, words in [
        ({"op": hvd.Adasum}, "no Adasum"),
        ({"backward_passes_per_step": 2}, "gradient_accumulation_steps"),
        ({"device_dense": "/gpu:0"}, "leave out device_dense"),
        ({"groups": 2}, "leave out `groups`"),
    ]:
        with raises(ValueError, words):
            hvd.DistributedOptimizer(SGD(), **options)
    with raises(ValueError, "only once"):
        hvd.DistributedOptimizer(hvd.DistributedOptimizer(SGD()))
    with raises(AttributeError, "leaves out Horovod's `elastic`"):
        hvd.elastic
    with raises(AttributeError, "save_best_only"):
        hvd.callbacks.BestModelCheckpoint
    with raises(ValueError, "jit_compile=False"):
        fit(network(seed=0), hvd.DistributedOptimizer(SGD()), jit_compile=True)
    assert all(hasattr(hvd, name) for name in hvd.__all__)

    def step(**options):
        table = tf.Variable(tf.zeros(3))
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, [rank, 2]))
        hvd.DistributedOptimizer(SGD(1.0), **options).apply_gradients([(tape.gradient(loss, table), table)])
        return table.numpy().tolist()

    with raises(ValueError, "sparse_as_dense=True"):
        step()
    print(step(sparse_as_dense=True))
    """
    assert run(lab, 2, text) == ["[-0.5, -0.5, -1.0]\n"] * 2
