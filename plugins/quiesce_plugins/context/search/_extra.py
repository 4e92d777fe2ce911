"""The libraries that searching needs, which are an optional install."""

from functools import cache
from importlib.util import find_spec

_LIBRARIES = ("filelock", "huggingface_hub", "numpy", "onnxruntime", "Stemmer", "tokenizers")


@cache
def lacking() -> str | None:
    """What is missing and how to get it, found without importing anything."""
    missing = [name for name in _LIBRARIES if not find_spec(name)]
    return f"search needs {', '.join(missing)}: pip install 'quiesce[search]'" if missing else None
