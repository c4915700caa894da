"""Real values between real ranks: classes that differ, the data stack, and evaluation as people write it."""

import collections
import dataclasses
import enum
import sys

import numpy as np
import pytest

import meshkit

import samples
from environments import environment
from harness import BIN, ROOT, free_port


@pytest.mark.parametrize("seeds", [12, pytest.param(1500, marks=[pytest.mark.heavy, pytest.mark.timeout(900)])])
def test_generated_values_and_reductions_on_ranks_with_different_hash_seeds(lab, seeds):
    def work():
        from values.codec import test_oracle

        for with_pickle in (False, True):
            with meshkit.connect(allow_pickle=with_pickle, job=f"pickle-{with_pickle}") as group:
                for seed in range(seeds):
                    test_oracle.check_gather(group, seed, with_pickle)
                    test_oracle.check_sum(group, seed)
                keyed = {frozenset("abcdef"): np.ones(1), (1, frozenset("uvwxyz")): np.ones(2)}
                assert group.all_reduce_(keyed)[frozenset("abcdef")] == 3

    place = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [lab.call(work, RANK=rank, PYTHONHASHSEED=rank + 1, **place) for rank in range(3)]
    assert [rank.value(800) for rank in ranks] == [None] * 3


def test_a_class_of_another_shape_on_one_rank_is_the_same_error_on_all(lab):
    def work(rank):
        fields = ["recall", "precision"] if rank == 2 else ["precision", "recall"]
        errors = []
        for value in [
            type("Row", (collections.namedtuple("Row", fields),), {})(0.9, 0.1),
            dataclasses.make_dataclass("Score", fields[:1])(0.9),
            enum.Enum("Label", fields).precision,
        ]:
            for verb in (meshkit.all_gather, meshkit.broadcast, meshkit.all_reduce):
                for extra in (0, np.ones(100_000)):
                    with pytest.raises(meshkit.PayloadError, match="Define it alike on every rank") as caught:
                        verb([value, extra])
                    errors += [str(caught.value)] * (verb is not meshkit.all_reduce)
        return errors, meshkit.all_reduce(1)

    first, *others = lab.values(work, 3)
    assert (others, first[1]) == ([first] * 2, 3)


def test_classes_that_no_module_names_arrive_from_a_root(lab):
    def work(rank):
        local = dataclasses.make_dataclass("Local", ["score"])
        rows = [collections.namedtuple("Row", ["id", "1st"], rename=True)(1, 2), local(3)] if rank == 0 else None
        row, own = meshkit.broadcast(rows)
        return repr(row), own == local(3)

    assert lab.values(work, 2) == [("Row(id=1, _1=2)", True)] * 2


def test_with_pickle_the_scripts_classes_arrive_as_themselves_and_stay_as_they_were(lab):
    script = lab.script("""
        import collections, threading, numpy as np, meshkit
        THRESHOLD, LOCK = 0.5, threading.Lock()

        class Prediction:
            def __init__(self, parent):
                self.parent, self.scores = parent, np.ones((100, 100), order="F")
            def accepted(self):
                with LOCK:
                    return 0.7 > THRESHOLD

        def threshold():
            return THRESHOLD

        def main():
            class Local:
                def limit(self):
                    return THRESHOLD
            return Local

        if meshkit.rank() == 0:
            class OnlyHere(Exception):
                pass

        Local, methods = main(), dict(vars(Prediction))
        value = {"function": threshold, "local": Local(), "closure": lambda rank=meshkit.rank(): rank}
        value["child"] = Prediction(value)
        gathered = meshkit.all_gather(value)
        THRESHOLD = 0.9
        for rank, got in enumerate(gathered):
            assert type(got["child"]) is Prediction and got["child"].parent is got and not got["child"].accepted()
            assert got["function"] is threshold and got["closure"]() == rank and got["child"].scores.flags.f_contiguous
            assert type(got["local"]) is Local and got["local"].limit() == 0.9
        assert methods.items() <= vars(Prediction).items()
        assert repr(meshkit.broadcast(None if meshkit.rank() else OnlyHere(3))) == "OnlyHere(3)"
        counts = collections.defaultdict(lambda: 0, hits=np.ones(10_000))
        assert meshkit.reduce_scatter({"n": dict(counts) if meshkit.rank() else counts})["n"]["hits"].sum() == 10_000
    """)
    lab.start([BIN / "meshkit", "run", "-n", 2, script], MESHKIT_ALLOW_PICKLE="on").succeed()


@pytest.mark.heavy
def test_tables_and_jax_between_ranks(lab):
    pytest.importorskip("jax")

    def work(rank):
        assert meshkit.all_reduce({"a": samples.Batch(np.ones(2), None)}) and not {"pandas", "jax"} & set(sys.modules)
        if rank == 0:
            import pandas as pd
        with pytest.raises(meshkit.PayloadError, match="import pandas on every rank"):
            meshkit.broadcast(None if rank else pd.Series([1]))
        from values.libraries.test_libraries import Grads, Layer, jax, jnp, pa, pd

        whole = pd.DataFrame({"n": np.arange(20_001), "label": pd.Categorical(list("abc") * 6667), "text": "x"})
        index = np.arange(20_002)[rank::2] % len(whole)
        shard = whole.iloc[index]
        data = {"own": shard, "counted": shard.reset_index(drop=True), "arrow": pa.table(shard[["n"]].to_dict("list"))}
        got = meshkit.gather_rows(data | {"jax": jnp.array(index), "plain": index}, shard["n"], total=len(whole))
        pd.testing.assert_frame_equal(got["own"], whole), pd.testing.assert_frame_equal(got["counted"], whole)
        assert got["arrow"]["n"].to_pylist() == got["jax"].tolist() == got["plain"].tolist() == list(range(len(whole)))
        for size in (2, 100_000):
            value = [Grads(jnp.ones(size, jnp.bfloat16), 8), Layer(np.ones(size), 4), jnp.float32(rank)]
            for grads, layer, scalar in (meshkit.all_reduce(value), meshkit.mesh_reduce("t", value, meshkit.SUM)):
                assert all(isinstance(leaf, jax.Array) for leaf in (grads.w, layer.w, scalar))
                assert (grads.heads, layer.width, grads.w.dtype, scalar) == (8, 4, jnp.bfloat16, 1)
                assert (grads.w == 2).all() and (layer.w == 2).all()
        with pytest.raises(meshkit.MismatchError, match="static fields"):
            meshkit.all_reduce(Grads(jnp.ones(100_000), rank))

    assert lab.values(work, 2, JAX_PLATFORMS="cpu") == [None] * 2


@pytest.mark.heavy
def test_a_class_registered_with_torch_keeps_its_static_part(pool):
    def work(group):
        import torch

        class Pack:
            def __init__(self, weight, bits):
                self.weight, self.bits = weight.clone(), bits

        torch.utils._pytree.register_pytree_node(Pack, lambda p: ([p.weight], p.bits), lambda c, bits: Pack(*c, bits))
        pack = Pack(torch.ones(50_000), 4)
        return [(got.weight.unique().item(), got.bits) for got in (group.all_reduce(pack), group.broadcast(pack))]

    assert pool.run(2, work) == [[(2, 4), (1, 4)]] * 2


def test_gather_rows_pads_and_takes_strings(pool):
    def work(group):
        import torch

        rank = group.rank()
        ids = [("q10", "q2"), (), ("q1", "q2")][rank]
        data = {"logits": torch.ones(len(ids), 1 + rank, 2), "tokens": np.full((len(ids), 3 - rank), 7), "id": ids}
        got = group.gather_rows(data, ids, total=3, pad_value=-100)
        for error, words, call in [
            (meshkit.MismatchError, "pad_value", lambda: group.gather_rows(data, ids)),
            (meshkit.MismatchError, "3 different ids", lambda: group.gather_rows(ids, ids, total=4)),
            (meshkit.MismatchError, "strings", lambda: group.gather_rows([1], [rank or "a"])),
            (meshkit.PayloadError, "of integers or of strings", lambda: group.gather_rows([1, 2], [1, "a"])),
            (
                meshkit.PayloadError,
                "uint8, cannot",
                lambda: group.gather_rows(np.ones((1, rank), "u1"), [0], pad_value=-1),
            ),
            (meshkit.PayloadError, r"\['loss'\].*all_reduce", lambda: group.gather_rows(samples.Output(0.5), [rank])),
        ]:
            with pytest.raises(error, match=words):
                call()
        return got["id"], got["logits"][..., 0].tolist(), got["tokens"].tolist()

    short = [1, -100, -100]
    assert (
        pool.run(3, work) == [(("q1", "q10", "q2"), [[1, 1, 1], short, short], [[7, -100, -100], [7] * 3, [7] * 3])] * 3
    )


@pytest.mark.parametrize("rows", [[2, 2, 2], [3, 0, 1]])
def test_a_differentiable_gather_has_the_gradients_of_one_process(pool, rows):
    def work(group):
        import torch

        def loss(parts, rank):
            whole = torch.cat(parts)
            return (whole @ whole.T).logsumexp(1).sum() * (rank + 1) + parts[rank].pow(3).sum()

        def derivatives(total, inputs):
            first = torch.autograd.grad(total, inputs, create_graph=True)
            return first, torch.autograd.grad(sum(part.square().sum() for part in first), inputs)

        torch.manual_seed(0)
        rank, shards = group.rank(), [torch.randn(count, 4, dtype=torch.double, requires_grad=True) for count in rows]
        wanted = derivatives(sum(loss(shards, other) for other in range(3)), shards)
        got = derivatives(loss(group.all_gather(shards[rank], differentiable=True), rank), shards[rank])
        torch.testing.assert_close([order[0] for order in got], [order[rank] for order in wanted])
        with pytest.raises(meshkit.PayloadError, match="one dense torch tensor"):
            group.all_gather(shards if rank else shards[0], differentiable=True)

    pool.run(3, work)


def test_verbs_are_graph_breaks_under_torch_compile(lab):
    def work(rank):
        import torch

        def step(x):
            total = meshkit.all_reduce(x * 2) + meshkit.world_size()
            gathered = torch.cat(meshkit.init().all_gather(total, differentiable=True))
            return meshkit.all_reduce_(gathered.cos(), async_op=True).result().sum()

        compiled_from = set()

        def backend(graph, inputs):
            compiled_from.update(node.stack_trace for node in graph.graph.nodes if node.stack_trace)
            return graph.forward

        for size in range(1, 12):
            assert torch.compile(step, backend=backend)(torch.ones(size)) == step(torch.ones(size))
        assert compiled_from and not any(meshkit.__path__[0] in trace for trace in compiled_from)
        with pytest.raises(meshkit.MismatchError, match=r"rank 1: barrier\('1'\) at .*test_values.py"):
            torch.compile(lambda x: meshkit.barrier(str(rank)) or x, backend=backend)(torch.ones(1))

    assert [(rank.value(100), rank.stderr) for rank in lab.ranks(work, 2)] == [(None, "")] * 2


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_a_real_reranker_on_shards_equals_one_process(lab):
    tools = environment("reranker", "torch==2.13.0", "transformers", "pandas")
    job = lab.start([tools / "meshkit", "run", "-n", 3, ROOT / "examples/rerank.py"])
    assert job.succeed(600).endswith("one process alone gets the same\n")
