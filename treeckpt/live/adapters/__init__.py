"""What treeckpt knows about particular frameworks. The rest of the package asks through `Adapter`."""

import sys

from treeckpt.live.adapters.accelerate import AccelerateAdapter
from treeckpt.live.adapters.base import Adapter
from treeckpt.live.adapters.deepspeed import DeepSpeedAdapter
from treeckpt.live.adapters.fsdp import Fsdp1Adapter, Fsdp2Adapter
from treeckpt.live.adapters.libraries import TorchaoAdapter, TorchdataAdapter
from treeckpt.live.adapters.omegaconf import OmegaConfAdapter
from treeckpt.live.adapters.transformers import TransformersAdapter
from treeckpt.live.adapters.tutel import TutelAdapter

_ADAPTERS = (
    Fsdp1Adapter(),
    Fsdp2Adapter(),
    TutelAdapter(),
    DeepSpeedAdapter(),
    TorchdataAdapter(),
    TorchaoAdapter(),
    OmegaConfAdapter(),
    TransformersAdapter(),
    AccelerateAdapter(),
)


def adapters_in_use() -> list[Adapter]:
    """The adapters whose frameworks are imported. The others can have no objects in a tree."""
    return [adapter for adapter in _ADAPTERS if adapter.package in sys.modules]
