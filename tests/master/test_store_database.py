"""The stores' database, without a master."""

from contextlib import closing

from meshkit.master.services.store_database import Stores
from meshkit.v1.master_pb2 import StoreRequest


def test_a_retried_change_gets_its_first_reply_even_after_a_crash(tmp_path):
    with closing(Stores(tmp_path, 1000, 1000)) as stores:
        stores.create("job")
        request = StoreRequest(
            name="job",
            epoch=stores.epochs["job"],
            client=2**64 - 1,
            sequence=1,
            verb=StoreRequest.ADD,
            keys=["n"],
            amount=3,
        )
        assert stores.answer(request).values == [b"3"]
    with closing(Stores(tmp_path, 1000, 1000)) as stores:
        assert stores.answer(request).values == [b"3"]
        request.sequence = 2
        assert stores.answer(request).values == [b"6"]
