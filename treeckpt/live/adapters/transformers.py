"""What a plain restore can tell about the models of transformers. `integrations/huggingface/` does the rest."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from torch import nn

from treeckpt.live.adapters.base import Adapter
from treeckpt.live.shards import Prefixes
from treeckpt.live.wrappers import imported_class


class TransformersAdapter(Adapter):
    package = "transformers.modeling_utils"

    def unsound_buffers(self, module: nn.Module, prefixes: Prefixes) -> Iterable[str]:
        names = []
        for start in self._outermost_models(prefixes):
            # The restore has succeeded. A model or a version of transformers that this cannot judge must not undo that.
            with contextlib.suppress(Exception):
                from treeckpt.integrations.huggingface.initialising import unsound_buffers

                names += unsound_buffers(module, start[:-1])
        return names

    def mismatch_advice(self, prefixes: Prefixes) -> str | None:
        if not self._outermost_models(prefixes):
            return None
        return (
            "If these are the Hub's files, which may name and arrange tensors unlike the model, use "
            "treeckpt.integrations.huggingface.load(model, source). It converts them as from_pretrained does."
        )

    def _outermost_models(self, prefixes: Prefixes) -> list[str]:
        """What the names in each start with."""
        kind = imported_class(f"{self.package}.PreTrainedModel")
        starts = [starts[0] for module, starts in prefixes.items() if isinstance(module, kind)]
        return [start for start in starts if not any(start != other and start.startswith(other) for other in starts)]
