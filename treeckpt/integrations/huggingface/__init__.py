"""Loads and exports the models of transformers and peft in the Hub's layout."""

from treeckpt.integrations.huggingface.packages import required_package as _required_package

_required_package("transformers")

from treeckpt.integrations.huggingface.exporting import export  # noqa: E402
from treeckpt.integrations.huggingface.loading import load  # noqa: E402

__all__ = ["export", "load"]
