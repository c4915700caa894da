"""Horovod's interface for Keras 3 and Keras 2, on real TensorFlow in environments of their own."""

import json

import numpy as np
import pytest

from integration.compat.test_horovod_tensorflow import run_on

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]

# The release of TensorFlow, how a script gets its Keras, and its optimizers.
KERASES = {
    "keras 3": ("newest", "import keras", "keras.optimizers"),
    "keras 2.13": ("2.13", "from tensorflow import keras", "keras.optimizers"),
    "keras 2.13 legacy": ("2.13", "from tensorflow import keras", "keras.optimizers.legacy"),
    "tf_keras": ("newest", "import tf_keras as keras", "keras.optimizers"),
    "tf_keras legacy": ("newest, with Keras 2", "from tensorflow import keras", "keras.optimizers.legacy"),
}
every_keras = pytest.mark.parametrize("keras", KERASES)

PRELUDE = """
    random = np.random.default_rng(0)
    x, y = random.normal(size=(48, 5)).astype("float32"), random.integers(3, size=48)

    def network(seed, built=True, **options):
        keras.utils.set_random_seed(seed)
        layers = [keras.layers.Dense(8, "tanh", **options), keras.layers.Dense(3, "softmax")]
        return keras.Sequential([keras.Input((5,))] * built + layers)

    def fit(model, optimizer, *callbacks, epochs=1, alone=False, batch=12, **options):
        if optimizer:
            model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
        rows, ranks = (slice(None), 1) if alone else (slice(rank, None, size), size)
        shard = {"x": x[rows], "y": y[rows], "batch_size": batch // ranks}
        return model.fit(**shard, epochs=epochs, shuffle=False, verbose=0, callbacks=list(callbacks)).history

    def state(model):
        variables = model.optimizer.variables
        return flat(model.weights + list(variables() if callable(variables) else variables))

    Broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback
"""


def run(lab, keras, size, text):
    release, importing, optimizers = KERASES[keras]
    head = f"    {importing}\n    optimizers = {optimizers}\n"
    return run_on(lab, release, size, head + PRELUDE + text, module="tensorflow.keras")


@pytest.mark.parametrize("size", [2, 3])
def test_keras_2_13_with_a_legacy_adam_ends_with_the_weights_of_one_process(lab, size):
    text = """
    model, alone = network(seed=rank), network(seed=0)
    fit(model, hvd.DistributedOptimizer(tf.keras.optimizers.legacy.Adam(0.01)), Broadcast(0), epochs=3)
    fit(alone, tf.keras.optimizers.legacy.Adam(0.01), epochs=3, alone=True)
    assert same_everywhere(state(model))
    np.testing.assert_allclose(state(model), state(alone), atol=1e-5)
    print(tf.__version__, int(model.optimizer.iterations))
    """
    assert run(lab, "keras 2.13 legacy", size, text) == ["2.13.1 12\n"] * size


@pytest.mark.parametrize(("keras", "size"), [("keras 3", 3), *((keras, 2) for keras in KERASES)])
def test_a_usual_script_ends_with_the_weights_of_one_process(lab, keras, size):
    text = """
    model = network(seed=rank)
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(0.3, momentum=0.9, global_clipnorm=0.5))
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
    results = [json.loads(output) for output in run(lab, keras, size, text)]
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
            hvd.reducescatter(value),
        ]

    expected = [[1.5, 3], [30, 60], [2, 4], [1.5, 3], [1, 2, 4], [2, 4], [1.5 * (rank + 1)]]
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
    assert run(lab, "keras 3", 2, text) == ["2\n"] * 2


@every_keras
def test_models_that_are_unbuilt_or_resumed(lab, keras):
    text = """
    model = network(seed=rank, built=False)
    schedule = hvd.callbacks.LearningRateScheduleCallback(0.01, 0.5, start_epoch=1, end_epoch=3)
    history = fit(model, hvd.DistributedOptimizer(optimizers.Adam(0.1)), Broadcast(0), schedule, epochs=4)
    np.testing.assert_allclose(history["lr"], [0.1, 0.01, 0.005, 0.005], rtol=1e-6)
    assert same_everywhere(state(model))

    resumed = network(seed=5)
    resumed.compile(hvd.DistributedOptimizer(optimizers.Adam(0.005)), "sparse_categorical_crossentropy")
    if rank == 0:
        model.save(path := "model.h5" if optimizers is not keras.optimizers else "model.keras")
        resumed = keras.models.load_model(path)
        assert type(resumed.optimizer) is optimizers.Adam
        if isinstance(resumed, tf.keras.Model):
            resumed = hvd.load_model(path)
        else:
            hvd.DistributedOptimizer(resumed.optimizer)
    fit(resumed, None, Broadcast(0))
    fit(model, None)
    np.testing.assert_allclose(state(resumed), state(model), atol=1e-6)
    print(int(resumed.optimizer.iterations))
    """
    assert run(lab, keras, 2, text) == ["20\n"] * 2


@every_keras
def test_embeddings_accumulation_and_local_layers(lab, keras):
    text = """
    model, alone = network(seed=rank), network(seed=0)
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    fit(model, hvd.DistributedOptimizer(optimizers.SGD(0.1, 0.9), **options), Broadcast(0), epochs=2, jit_compile=True)
    fit(alone, optimizers.SGD(0.1, 0.9), epochs=2, alone=True, batch=24)
    np.testing.assert_allclose(flat(model.weights), flat(alone.weights), atol=1e-6)

    model = network(seed=0)
    fit(model, hvd.PartialDistributedOptimizer(optimizers.SGD(0.1), local_layers=model.layers[1]))
    assert [same_everywhere(flat(layer.weights)) for layer in model.layers] == [True, False]
    for local in (lambda layer: layer.weights, lambda layer: layer.kernel):
        model = network(seed=rank)
        fit(model, hvd.DistributedOptimizer(optimizers.SGD(0.1)), Broadcast(0, local_variables=local(model.layers[1])))
        assert [same_everywhere(flat(layer.weights)) for layer in model.layers] == [True, False]

    def embedded(optimizer, **options):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Embedding(9, 2), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
        fit(model := keras.Sequential([keras.Input((5,), dtype="int32"), *layers]), optimizer, **options)
        return flat(model.weights)

    x = random.integers(9, size=(48, 5))
    expected = embedded(optimizers.SGD(0.5), alone=True)
    for sparse_as_dense in (False, True):
        found = embedded(hvd.DistributedOptimizer(optimizers.SGD(0.5), sparse_as_dense=sparse_as_dense))
        np.testing.assert_allclose(found, expected, atol=1e-6)
    print("equal")
    """
    assert run(lab, keras, 2, text) == ["equal\n"] * 2


def test_keras_3_in_mixed_precision_and_with_its_own_accumulation(lab):
    text = """
    model = network(seed=rank)
    fit(model, hvd.DistributedOptimizer(optimizers.SGD(0.1, gradient_accumulation_steps=2)), Broadcast(0))
    assert same_everywhere(state(model)) and flat(model.weights) != flat(network(seed=0).weights)

    keras.mixed_precision.set_global_policy("mixed_float16")
    with raises(ValueError, "Put it inside"):
        fit(network(seed=0), hvd.DistributedOptimizer(optimizers.SGD()))
    model = network(seed=0)
    optimizer = hvd.DistributedOptimizer(optimizers.LossScaleOptimizer(optimizers.SGD(), 64.0))
    x[1] = np.inf  # in one batch of one rank
    fit(model, optimizer)
    assert same_everywhere(state(model)) and np.isfinite(state(model)).all()
    print(float(optimizer.dynamic_scale), int(optimizer.inner_optimizer.iterations))
    """
    assert run(lab, "keras 3", 2, text) == ["32.0 3\n"] * 2


@pytest.mark.parametrize("keras", ["keras 2.13", "keras 2.13 legacy"])
def test_keras_2_in_mixed_precision_with_either_nesting(lab, keras):
    text = """
    keras.mixed_precision.set_global_policy("mixed_float16")
    x[1] = np.inf  # in one batch of one rank
    scaled = lambda inner: keras.mixed_precision.LossScaleOptimizer(inner, True, 64)
    distributed = hvd.DistributedOptimizer
    for optimizer in (scaled(distributed(optimizers.SGD())), distributed(scaled(optimizers.SGD()))):
        fit(model := network(seed=rank), optimizer, Broadcast(0), hvd.callbacks.LearningRateScheduleCallback(0.1, 1))
        assert same_everywhere(state(model)) and np.isfinite(state(model)).all()
        print(float(optimizer.loss_scale))
    """
    assert run(lab, keras, 2, text) == ["32.0\n32.0\n"] * 2


@pytest.mark.parametrize("keras", ["keras 3", "keras 2.13 legacy"])
def test_errors_say_what_is_wrong_and_where(lab, keras):
    text = """
    from meshkit.compat.horovod.tensorflow.keras.callbacks import MetricAverageCallback

    for call, words in [
        (lambda: hvd.DistributedOptimizer(optimizers.SGD(), op=hvd.Adasum), "no Adasum"),
        (lambda: hvd.DistributedOptimizer(optimizers.SGD(), backward_passes_per_step=0), "from 1 up"),
        (lambda: hvd.DistributedOptimizer(hvd.DistributedOptimizer(optimizers.SGD())), "only once"),
        (lambda: hvd.DistributedOptimizer("adam"), "expected an optimizer"),
        (lambda: Broadcast(0, local_variables=network(seed=0).layers), "expected a variable"),
    ]:
        with raises(ValueError, words):
            call()
    with raises(Exception, "Pass jit_compile=False"):  # AutoGraph may give it a class of its own
        fit(network(seed=0), hvd.DistributedOptimizer(optimizers.SGD()), jit_compile=True)
    with raises(AttributeError, "leaves out Horovod's `elastic`"):
        hvd.elastic
    with raises(AttributeError, "save_best_only"):
        hvd.callbacks.BestModelCheckpoint
    assert all(hasattr(hvd, name) for name in hvd.__all__)

    with raises(tf.errors.OpError, f"at script.py:{line_of('return model.fit(')}"):
        fit(network(seed=0), hvd.DistributedOptimizer(optimizers.SGD(), name=str(rank)))
    print("refused")
    """
    assert run(lab, keras, 2, text) == ["refused\n"] * 2


@every_keras
def test_gradients_are_reduced_once_and_where_horovod_reduces_them(lab, keras):
    text = """
    import meshkit.compat.horovod.tensorflow as hvt

    def clipped(pairs):
        return [(tf.clip_by_value(gradient, -1, 1), variable) for gradient, variable in pairs]

    def by_tape(tape, loss, w, **options):
        return zip(hvt.DistributedGradientTape(tape, **options).gradient(loss, [w]), [w])

    def weight_after(step, in_graph, **options):
        w, optimizer = tf.Variable(0.0), hvd.DistributedOptimizer(optimizers.SGD(1.0), **options)

        def train():
            with tf.GradientTape() as tape:
                loss = w * [10.0, -4.0][rank]
            step(optimizer, tape, loss, w)

        train = tf.function(train) if in_graph else train
        train(), train()
        return float(w) / 2

    plain = lambda o, tape, loss, w: o.apply_gradients(zip(tape.gradient(loss, [w]), [w]))
    cases = [
        (plain, {}, -3),
        (lambda o, *rest: o.apply_gradients(by_tape(*rest, op=hvd.Sum)), {"op": hvd.Sum}, -6),
        (lambda o, *rest: o.apply_gradients(clipped(by_tape(*rest, op=hvd.Sum))), {"op": hvd.Sum}, -1),
    ]
    if hasattr(optimizers.SGD, "stateless_apply"):
        cases += [(plain, {"op": hvd.Sum}, -6)]
    else:
        is_legacy = optimizers is not keras.optimizers
        skip = {"experimental_aggregate_gradients": False} if is_legacy else {"skip_gradients_aggregation": True}

        def computed(o, tape, loss, w):
            return (o._compute_gradients if is_legacy else o.compute_gradients)(loss, [w], tape=tape)

        clipping = lambda o, *rest: o.apply_gradients(clipped(computed(o, *rest)))
        minimize = lambda o, tape, loss, w: o.minimize(loss, [w], tape=tape)
        cases += [
            (minimize, {"op": hvd.Sum}, -6),
            (minimize, {"op": hvd.Sum, "backward_passes_per_step": 2}, -6),
            (clipping, {}, -1),
            (lambda o, *rest: o.apply_gradients(computed(o, *rest), **skip), {}, -3),
            (lambda o, tape, loss, w: o.apply_gradients(zip(tape.gradient(loss, [w]), [w]), **skip), {}, -3),
        ]
        with raises(ValueError, "differ between the ranks"):
            weight_after(plain, False, op=hvd.Sum)
        with raises(ValueError, "cannot be changed between"):
            weight_after(clipping, False, backward_passes_per_step=2)
    for number, (step, options, wanted) in enumerate(cases):
        assert [weight_after(step, in_graph, **options) for in_graph in (False, True)] == [wanted] * 2, number
    table = tf.Variable(tf.zeros((3, 1)))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.gather(table, [rank]))
    (rows,) = hvt.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, [table])
    (rows,), _ = tf.clip_by_global_norm([rows], 9)
    hvd.DistributedOptimizer(optimizers.SGD(1.0), op=hvd.Sum).apply_gradients([(rows, table)])
    np.testing.assert_allclose(flat([table]), [-1, -1, 0], rtol=1e-6)
    print("once")
    """
    assert run(lab, keras, 2, text) == ["once\n"] * 2
