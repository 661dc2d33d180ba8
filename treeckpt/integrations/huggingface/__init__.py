"""Loads and exports the models of transformers and peft in the Hub's layout."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{__name__} needs the package {error.name}. Install it with: pip install 'treeckpt[huggingface]'",
        name=error.name,
    ) from error

__all__: list[str] = []
