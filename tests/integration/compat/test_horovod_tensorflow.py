"""Horovod's interface for TensorFlow, on real TensorFlow in environments of its own."""

import pytest

from environments import environment
from harness import free_port

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]

NEWEST = ("keras", "tensorflow", "keras>=3", "tf-keras")
RELEASES = {
    "2.13": (("keras2", "tensorflow-cpu==2.13.1"), {}),
    "newest": (NEWEST, {}),
    "newest, with Keras 2": (NEWEST, {"TF_USE_LEGACY_KERAS": 1}),
}
both_releases = pytest.mark.parametrize("release", ["2.13", "newest"])

PRELUDE = """
    import contextlib, json
    import numpy as np, tensorflow as tf
    import meshkit

    hvd.init()
    rank, size = hvd.rank(), hvd.size()

    def flat(variables):
        return np.concatenate([np.ravel(variable.numpy()) for variable in variables]).tolist()

    def same_everywhere(value):
        return all(other == value for other in hvd.allgather_object(value))

    def line_of(start):
        with open(__file__) as script:
            return next(number for number, line in enumerate(script, 1) if line.strip().startswith(start))

    @contextlib.contextmanager
    def raises(kind, words):
        try:
            yield
        except kind as error:
            assert words in str(error), error
        else:
            raise AssertionError(f"no error about {words}")
"""


def run_on(lab, release, size, text, module="tensorflow"):
    """Starts the ranks with the variables of horovodrun, and returns what they print."""
    requirements, variables = RELEASES[release]
    script = lab.script(f"    import meshkit.compat.horovod.{module} as hvd\n{PRELUDE}{text}")
    command = [environment(*requirements) / "python", script]
    launch = {"HOROVOD_SIZE": size, "HOROVOD_LOCAL_SIZE": size, "HOROVOD_GLOO_RENDEZVOUS_PORT": free_port()}
    launch |= {"KERAS_HOME": lab.directory, **variables}
    ranks = [lab.start(command, HOROVOD_RANK=rank, HOROVOD_LOCAL_RANK=rank, **launch) for rank in range(size)]
    outputs = [rank.succeed(300) for rank in ranks]
    assert not any("AutoGraph" in rank.stderr for rank in ranks), ranks[0].stderr
    return outputs


@both_releases
@pytest.mark.parametrize("size", [2, 3])
def test_a_tape_in_a_function_ends_with_the_weights_of_one_process(lab, release, size):
    text = """
    random = np.random.default_rng(0)
    x, y = random.integers(9, size=(4, 12, 5)), random.normal(size=(4, 12, 1)).astype("float32")

    def train(seed, rows, distributed):
        tf.keras.utils.set_random_seed(seed)
        layers = tf.keras.layers
        model = tf.keras.Sequential([layers.Embedding(9, 2), layers.GlobalAveragePooling1D(), layers.Dense(1)])
        model(x[0])
        optimizer = tf.keras.optimizers.SGD(0.1, momentum=0.9)
        if distributed:
            hvd.broadcast_variables(model.variables, root_rank=0)

        @tf.function
        def step(x, y, first):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x) - y))
            if distributed:
                tape = hvd.DistributedGradientTape(tape)
            gradients = tape.gradient(loss, model.trainable_variables)
            assert isinstance(gradients[0], tf.IndexedSlices)
            optimizer.apply_gradients(zip(gradients, model.trainable_variables))
            if first and distributed:
                hvd.broadcast_variables(model.variables, root_rank=0)
                hvd.broadcast_variables(optimizer.variables, root_rank=0)
            return hvd.allreduce(loss) if distributed and hvd.size() > 1 else loss

        losses = [float(step(x[n % 4, rows], y[n % 4, rows], n == 0)) for n in range(8)]
        return losses + flat(model.weights)

    found = train(rank, slice(rank, None, size), True)
    np.testing.assert_allclose(found, train(0, slice(None), False), atol=1e-5)
    print(same_everywhere(found))
    """
    assert run_on(lab, release, size, text) == ["True\n"] * size


@both_releases
def test_collectives_and_their_gradients(lab, release):
    """The gradients are Horovod's, as for torch. The tape is tried in a function, around one, and without."""
    text = """
    splits = [[0, 2], [1, 1]][rank]
    cases = [
        (lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16), 2, [[1.5] * 2] * 2, [[2, 4]] * 2),
        (lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=3), 2, [[9, 9]] * 2, [[12, 24]] * 2),
        (lambda x: hvd.grouped_allreduce([x, 2 * x, tf.constant(1)])[1], 1, [[3]] * 2, [[4]] * 2),
        (hvd.allgather, 1 + rank, [[1, 2, 2]] * 2, [[2], [4, 6]]),
        (lambda x: hvd.grouped_allgather([x, x[0]])[1], 1, [[1, 2]] * 2, [[2], [4]]),
        (lambda x: hvd.broadcast(x, 1), 2, [[2, 2]] * 2, [[0, 0], [2, 4]]),
        (lambda x: hvd.alltoall(x, splits)[0], 2, [[2], [1, 1, 2]], [[3, 6], [1, 9]]),
        (hvd.alltoall, 2, [[1, 2]] * 2, [[1, 3], [2, 6]]),
        (hvd.reducescatter, 3, [[1.5, 1.5], [1.5]], [[1, 2, 3]] * 2),
        (lambda x: hvd.grouped_reducescatter([x, x], op=hvd.Sum)[0], 3, [[3, 3], [3]], [[2, 4, 6]] * 2),
    ]

    def differentiate(call, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = call(x)
            loss = tf.reduce_sum(y * tf.cumsum(tf.ones_like(y)) * (1 + 2 * rank))
        return y, tf.convert_to_tensor(tape.gradient(loss, x))

    for number, (call, rows, result, gradient) in enumerate(cases):
        x = tf.fill([rows], rank + 1.0)
        for found in (differentiate(call, x), tf.function(differentiate)(call, x), differentiate(tf.function(call), x)):
            assert [each.numpy().tolist() for each in found] == [result[rank], gradient[rank]], (number, found)

    def many(x):  # their gradients do not depend on each other
        return tf.add_n([hvd.allreduce(x * n, name=str(n)) for n in range(30)])

    assert differentiate(tf.function(many), tf.ones(1))[1].numpy() == 2 * sum(range(30))
    assert tf.function(hvd.alltoall)(tf.zeros(2), splits)[1].numpy().tolist() == [[0, 1], [2, 1]][rank]
    assert hvd.allreduce(tf.constant([-3, 3]) * rank).numpy().tolist() == [-1, 1]
    with raises(NotImplementedError, "hvd.Max has no gradient"):
        differentiate(lambda x: hvd.allreduce(x, op=hvd.Max), tf.ones(1))

    slices = hvd.allreduce(tf.IndexedSlices(tf.ones([1 + rank, 1]), tf.range(1 + rank), tf.constant([3, 1])))
    print(type(slices).__name__, tf.convert_to_tensor(slices).numpy().tolist())
    """
    assert run_on(lab, release, 2, text) == ["IndexedSlices [[1.0], [0.5], [0.0]]\n"] * 2


@both_releases
def test_process_sets_join_and_local_sources(lab, release):
    text = """
    pair = hvd.add_process_set([0, 2])
    shared, local = tf.Variable(float(rank)), tf.Variable(1.0)

    @tf.function
    def gradients(**options):
        with hvd.DistributedGradientTape(tf.GradientTape(), **options) as tape:
            tape.register_local_source(local)
            loss = (shared + local) * (hvd.rank() + 1) * 6
        return tape.gradient(loss, {"shared": shared, "local": local})

    def numbers(**options):
        return {name: round(float(value), 4) for name, value in gradients(**options).items()}

    assert numbers() == {"shared": 12, "local": 2 * (rank + 1)}
    assert numbers(process_set=pair, op=hvd.Sum)["shared"] == [24, 12, 24][rank]
    if pair.included():
        hvd.broadcast_([shared], 2, process_set=pair)
    assert float(shared) == [2, 1, 2][rank]
    places = tf.function(lambda: [hvd.rank_op(), hvd.size_op(1), hvd.process_set_included_op(1), hvd.local_size_op()])
    assert list(map(int, places())) == [rank, 2, rank != 1, 3]

    print([numbers()["shared"] for _ in range([1, 3, 2][rank])], int(tf.function(hvd.join)()))
    """
    assert run_on(lab, release, 3, text) == ["[12.0] 1\n", "[12.0, 10.0, 4.0] 1\n", "[12.0, 10.0] 1\n"]


@both_releases
def test_errors_say_what_is_wrong_and_where(lab, release):
    text = """
    @tf.function
    def step(x):
        if tf.size(x) > 0:
            x = hvd.broadcast(x, hvd.rank())
        return x

    with raises(tf.errors.OpError, f"root=1 at script.py:{line_of('x = hvd.broadcast')}"):
        step(tf.ones(1))
    with raises(hvd.HorovodInternalError, f"root=1 at script.py:{line_of('hvd.broadcast(1')}"):
        hvd.broadcast(1, rank)
    with raises(tf.errors.OpError, f"call is at script.py:{line_of('tf.function(lambda')}"):
        tf.function(lambda: hvd.allreduce(tf.ones(1 + rank)))()
    with raises(ValueError, "3 rows do not divide"):
        hvd.alltoall(tf.ones(3))

    with raises(AttributeError, "no TensorFlow 1 sessions"):
        hvd.BroadcastGlobalVariablesHook
    with raises(NotImplementedError, "no TensorFlow 1 sessions"):
        hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer())
    with raises(NotImplementedError, "no TensorFlow 1 sessions"), tf.Graph().as_default():
        hvd.allreduce(tf.ones(1))
    print(all(hasattr(hvd, name) for name in hvd.__all__), hvd.broadcast_object(rank, 1))
    """
    assert run_on(lab, release, 2, text) == ["True 1\n"] * 2
