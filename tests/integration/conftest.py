import pytest

import gpus


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    return gpus.build_stand_in(tmp_path_factory.mktemp("nccl"))


@pytest.fixture
def stand_in(lab, stand_in_library):
    return {"STAND_IN_DIRECTORY": lab.directory, "STAND_IN_LIBRARY": stand_in_library}


@pytest.fixture(params=["stand_in", pytest.param("real", marks=pytest.mark.gpu)])
def either(request):
    if request.param == "real":
        import torch

        assert torch.cuda.device_count(), "these tests need a GPU and a CUDA build of torch"
        return {}
    return request.getfixturevalue("stand_in")
