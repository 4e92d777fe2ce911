"""The default embedder: a sentence model in ONNX, with mean pooling."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from quiesce import InvalidInput

_TOKENS = 256
_FILES = ("tokenizer.json", "onnx/model.onnx")
_FIX = "set model in [plugin.search] to a model on the hub, or to a folder that holds model.onnx and tokenizer.json"


class OnnxEmbedder:
    def __init__(self, model: str, root: Path) -> None:
        self._model = model
        self._folder = root / Path(model).expanduser()

    @property
    def name(self) -> str:
        return self._model

    def embed(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        from concurrent.futures import ThreadPoolExecutor

        import numpy

        tokenizer, session = self._loaded
        wanted = {each.name for each in session.get_inputs()}

        def embed_one(text: str) -> Any:  # on a CPU, padding a batch costs more than batching saves
            ids = numpy.array([tokenizer.encode(text[: _TOKENS * 16]).ids], numpy.int64)
            inputs = {"input_ids": ids, "attention_mask": numpy.ones_like(ids), "token_type_ids": numpy.zeros_like(ids)}
            output = session.run(None, {name: inputs[name] for name in wanted})[0][0]
            vector = output.mean(axis=0) if output.ndim == 2 else output
            return vector / numpy.linalg.norm(vector)

        if len(texts) == 1:
            return [embed_one(texts[0])]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
            return list(threads.map(embed_one, texts))

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        import onnxruntime
        import tokenizers

        vocabulary, weights = map(self._file, _FILES)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # a text is too little work to share, so a batch shares out whole texts
        try:
            tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
            tokenizer.padding, tokenizer.truncation = None, tokenizers.Truncation(max_length=_TOKENS)
            return tokenizer.compile(), onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise InvalidInput(f'the embedding model "{self._model}" cannot be loaded ({error}): {_FIX}') from None

    def _file(self, name: str) -> str:
        if self._folder.is_dir() or self._model.startswith((".", "/", "~")):
            for path in (self._folder / name, self._folder / Path(name).name):
                if path.is_file():
                    return str(path)
            raise InvalidInput(f"{self._folder} holds no {Path(name).name}: {_FIX}")
        from huggingface_hub import hf_hub_download

        with suppress(OSError, ValueError):
            return str(hf_hub_download(self._model, name, local_files_only=True))
        print(f"downloading {name} of {self._model}, once", file=sys.stderr)
        try:
            return str(hf_hub_download(self._model, name))
        except Exception as error:  # the hub's client raises those of its HTTP library too
            raise InvalidInput(
                f'the embedding model "{self._model}" cannot be downloaded ({type(error).__name__}): '
                f"check the network, or {_FIX}"
            ) from None
