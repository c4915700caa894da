"""`hvd.elastic`, on `meshkit.steps`. A step is all that happens between two commits."""

from meshkit.compat.horovod.torch.elastic._sampler import ElasticSampler
from meshkit.compat.horovod.torch.elastic._state import ObjectState, TorchState
from meshkit.compat.horovod.torch.elastic._training import run

__all__ = ["ElasticSampler", "ObjectState", "TorchState", "run"]
