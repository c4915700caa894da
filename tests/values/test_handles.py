"""Datasets travel by their rows, and what pickles as a mere handle is refused."""

from multiprocessing import shared_memory

import numpy as np
import pytest

import meshkit
from meshkit.values.libraries import arrow

from samples import Opaque

datasets, pa = pytest.importorskip("datasets"), pytest.importorskip("pyarrow")


def round_trip(value, **options):
    with meshkit.connect(world_size=1, **options) as alone:
        return alone.broadcast(value)


def made(rows):
    columns = {"id": rows, "label": [row % 2 for row in rows], "meta": [{"text": str(row)} for row in rows]}
    return datasets.Dataset.from_dict(columns, split="test").cast_column("label", datasets.ClassLabel(names=["a", "b"]))


def test_a_dataset_on_disk_arrives_with_its_rows_also_inside_a_pickle(tmp_path):
    made(list(range(10))).save_to_disk(tmp_path)
    shard = datasets.load_from_disk(tmp_path).shuffle(seed=0).shard(2, 1).with_format("numpy", ["id"])
    arrived = [round_trip(shard), round_trip(datasets.DatasetDict(test=shard))["test"]]
    arrived += [round_trip([Opaque(1), shard], allow_pickle=True)[1]]
    for each in arrived:
        assert (each.cache_files, each.to_list()) == ([], shard.to_list())
        assert (each.features, each.format, each.split) == (shard.features, shard.format, shard.split)
    column = shard.with_format(None)["meta"]["text"]
    assert type(round_trip(column)) is type(column) and list(round_trip(column)) == list(column)


def test_datasets_and_their_columns_are_joined_and_put_in_order():
    whole = made([2, 0, 1, 0])
    joined = meshkit.CONCAT([whole.select([0]), [], whole.select([1, 2, 3]).select_columns(["meta", "id", "label"])])
    assert (joined.to_list(), joined.features) == (whole.to_list(), whole.features)
    with meshkit.connect(world_size=1) as group:
        assert group.gather_rows(whole, whole["id"], total=3).to_list() == made([0, 1, 2]).to_list()
        assert list(group.gather_rows(whole["meta"]["text"], whole["id"])) == ["0", "1", "2"]
        group.assert_same(whole)
        for rows in (whole, whole["meta"]["text"]):
            with pytest.raises(meshkit.MismatchError, match="no copies"):
                group.gather_rows(rows, [0, 0, 1, 2])
    with pytest.raises(meshkit.MismatchError, match="features"):
        meshkit.CONCAT([whole, whole.remove_columns("id")])


@pytest.fixture
def handles():
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    memory, freed = shared_memory.SharedMemory(create=True, size=8), torch.ones(2)
    freed.untyped_storage().resize_(0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield {
            "full_tensor": distribute_tensor(torch.ones(2), DeviceMesh("cpu", [0]), [Shard(0)]),
            "list of its rows": made([0]).to_iterable_dataset(),
            "with_format": made([0]).with_transform(dict),
            "its buf": memory,
            "has been freed": freed,
        }
    finally:
        dist.destroy_process_group()
        memory.close(), memory.unlink()


def test_a_handle_is_refused_with_or_without_pickle_and_pickle_is_not_advised(handles):
    for cure, handle in handles.items():
        for allow_pickle, value in [(False, [handle]), (True, [handle]), (True, [Opaque(1), Opaque(handle)][::-1])]:
            with pytest.raises(meshkit.PayloadError, match=rf"value\[0\]: .*{cure}") as raised:
                round_trip(value, allow_pickle=allow_pickle)
            assert "pickle" not in str(raised.value)


@pytest.mark.parametrize("version", ["V4", "V5"])
@pytest.mark.parametrize("in_dictionary", [False, True])
def test_compressed_arrow_data_is_refused_before_it_expands(version, in_dictionary):
    column = pa.array(["x" * 1_000_000])
    table, sink = pa.table({"": column.dictionary_encode() if in_dictionary else column}), pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", metadata_version=getattr(pa.ipc.MetadataVersion, version))
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write(table)
    stream = np.frombuffer(sink.getvalue(), np.uint8)
    assert len(stream) < 2000
    with pytest.raises(ValueError, match="compressed"):
        arrow.put_together("Table", 0, stream)
    assert round_trip(table).equals(table)
