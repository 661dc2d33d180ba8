"""Imports the packages of the `huggingface` extra, which treeckpt itself does not install."""

from functools import partial

from treeckpt.integrations.extras import import_from_extra

required_package = partial(import_from_extra, "huggingface")
