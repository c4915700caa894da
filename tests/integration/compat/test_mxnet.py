"""The KVStore `dist_meshkit`, on real MXNet in an environment of its own."""

import json
import socket
import sys

import numpy as np
import pytest

from environments import environment

PRELUDE = """
    import contextlib, json
    import mxnet as mx, numpy as np
    import meshkit, meshkit.compat.mxnet

    store = mx.kv.create("dist_meshkit")
    rank, size = store.rank, store.num_workers

    @contextlib.contextmanager
    def raises(kind, words):
        try:
            yield
        except kind as error:
            assert words in str(error), error
        else:
            raise AssertionError(f"no error about {words}")
"""


def on_two_workers(lab, text, host="localhost"):
    python = environment("mxnet", "mxnet==1.9.1", "numpy==1.23.5") / "python"
    (token := lab.directory / "token").write_text("a token for this test")
    token.chmod(0o600)
    master = lab.master("--host", host, "--token-file", token)
    launch = {"DMLC_PS_ROOT_URI": host, "DMLC_PS_ROOT_PORT": master.port, "DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 0}
    command = [python, lab.script(PRELUDE + text)]
    workers = [lab.start(command, DMLC_ROLE="worker", MESHKIT_TOKEN=token.read_text(), **launch) for _ in range(2)]
    return [json.loads(worker.succeed(120)) for worker in workers]


def own_name():
    """The machine's name. A container's does not always resolve."""
    try:
        socket.getaddrinfo(socket.gethostname(), None)
    except OSError:
        return "localhost"
    return socket.gethostname()


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_gluon_trains_with_a_host_name_for_the_scheduler(lab):
    text = """
    random = np.random.default_rng(0)
    x, y = mx.nd.array(random.normal(size=(24, 5))), mx.nd.array(random.normal(size=(24, 1)))
    settings = {"learning_rate": 0.1, "momentum": 0.9}

    def train(rank, size, kvstore):
        mx.random.seed(0)
        net = mx.gluon.nn.Sequential()
        net.add(mx.gluon.nn.Dense(8, "tanh"), mx.gluon.nn.Dense(1))
        net.initialize(mx.init.Xavier())
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd", settings, kvstore=kvstore)
        losses = []
        for _ in range(10):
            with mx.autograd.record():
                loss = mx.gluon.loss.L2Loss()(net(x[rank::size]), y[rank::size])
            loss.backward()
            trainer.step(len(x))
            losses.append(loss.mean().asscalar())
        assert losses[-1] < losses[0]
        return np.concatenate([p.data().asnumpy().ravel() for p in net.collect_params().values()]).tolist()

    print(json.dumps([rank, train(rank, size, "dist_meshkit"), train(0, 1, None)]))
    """
    first, second = sorted(on_two_workers(lab, text, own_name()))
    assert (first[0], second[0]) == (0, 1) and first[1] == second[1]
    np.testing.assert_allclose(first[1], first[2], atol=1e-5)


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_the_stores_calls_and_what_is_left_out(lab):
    text = """
    def mine(*shape, device=0, dtype="float32"):
        return mx.nd.full(shape, rank + 1, mx.cpu(device), dtype)

    def lists(arrays):
        return [array.asnumpy().tolist() for array in arrays]

    devices, outs = [mine(2), mine(2, device=1)], [mine(2), mine(2, device=1)]
    store.pushpull("a", devices, outs)
    assert lists(outs) == [[6, 6]] * 2 and lists(devices) == [[rank + 1] * 2] * 2
    values = [mine(1, dtype="float16"), devices]
    store.pushpull([1, 2], values)
    assert lists([values[0], *devices]) == [[3], [6, 6], [6, 6]]
    store.broadcast("b", mine(2), outs)
    assert lists(outs) == [[1, 1]] * 2
    with mx.util.np_shape(True):
        scalars = [mx.np.array(rank + 1.0), mx.np.array(10.0)]
        store.pushpull("scalar", scalars)
        assert lists(scalars) == [23, 23]

    with raises(meshkit.MismatchError, "shape"):
        store.pushpull("c", mine(2 + rank))
    with raises(meshkit.MismatchError, "float64"):
        store.broadcast("d", mine(2, dtype=["float32", "float64"][rank]), outs)
    with raises(meshkit.PayloadError, "its `out` has (2,)"):
        store.pushpull("e", mine(1), outs)
    with raises(meshkit.PayloadError, "no sparse arrays"):
        store.pushpull("f", mine(2, 2).tostype("row_sparse"))
    for name in ("init", "push", "pull", "row_sparse_pull", "set_optimizer", "save_optimizer_states"):
        with raises(meshkit.ConfigError, f"has no {name}"):
            getattr(store, name)("g", outs)

    def step(layer, **options):
        layer.initialize()
        with mx.autograd.record():
            layer(mine(2, 2)).backward()
        mx.gluon.Trainer(layer.collect_params(), "sgd", kvstore=store, **options).step(1)

    with raises(meshkit.ConfigError, "compression_params"):
        step(mx.gluon.nn.Dense(1), compression_params={"type": "2bit"})
    with raises(ValueError, "update_on_kvstore=False"):
        step(mx.gluon.nn.Dense(1), update_on_kvstore=True)
    with raises(ValueError, "sparse gradients"):
        step(mx.gluon.nn.Embedding(3, 1, sparse_grad=True))
    with raises(meshkit.ConfigError, "in place of a Module"):
        layer = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1)
        module = mx.mod.Module(mx.sym.LinearRegressionOutput(layer, name="softmax"))
        module.fit(mx.io.NDArrayIter(mine(2, 2), mine(2, 1)), kvstore=store, num_epoch=1)
    with raises(meshkit.MismatchError, "same order"):
        store.pushpull(rank, mine(1))
    print(size)
    """
    assert on_two_workers(lab, text) == [2, 2]


@pytest.mark.parametrize("role", ["scheduler", "server"])
def test_other_roles_are_told_what_takes_their_place(lab, role):
    process = lab.start([sys.executable, "-c", "import meshkit.compat.mxnet"], DMLC_ROLE=role)
    assert process.wait() == 1
    assert f"DMLC_ROLE is {role}" in process.stderr and "Run meshkit-master" in process.stderr
