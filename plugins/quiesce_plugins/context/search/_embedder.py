"""The default embedder: a sentence model with mean pooling, in ONNX or, through Transformers, as its own weights."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from quiesce import InvalidInput

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_TOKENS = 256
_WEIGHTS = ("onnx/model.onnx", "model.safetensors")
_QUANTISED = "onnx/model_quantized.onnx"  # of the default model, it finds as much in less than half the time
_FIX = "set model in [plugin.search] to a model on the hub, or to a folder that holds model.onnx and tokenizer.json"

_Network = Callable[[list[int]], Any]


class OnnxEmbedder:
    def __init__(self, model: str, root: Path) -> None:
        self._model = model
        self._folder = root / Path(model).expanduser()
        self._loaded: tuple[Any, _Network] | None = None
        self._loading = threading.Lock()

    @property
    def name(self) -> str:
        return self._model

    def embed(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        from concurrent.futures import ThreadPoolExecutor

        import numpy

        with self._loading:
            tokenizer, network = self._loaded = self._loaded or self._load()

        def embed_one(text: str) -> Any:  # on a CPU, padding a batch costs more than batching saves
            output = network(list(tokenizer.encode(text[: _TOKENS * 16]).ids))
            vector = output.mean(axis=0) if output.ndim == 2 else output
            return vector / numpy.linalg.norm(vector)

        if len(texts) == 1:
            return [embed_one(texts[0])]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
            return list(threads.map(embed_one, texts))

    def _load(self) -> tuple[Any, _Network]:
        import tokenizers

        vocabulary = self._file("tokenizer.json")
        weights = self._file(*([_QUANTISED] if self._model == DEFAULT_MODEL else []), *_WEIGHTS)
        is_onnx = weights.endswith(".onnx")
        if not is_onnx:
            self._need_transformers()
            self._file("config.json")  # so that it is beside the weights
        try:
            tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
            tokenizer.no_padding()
            tokenizer.enable_truncation(_TOKENS)
            return tokenizer, _onnx(weights) if is_onnx else _transformers(weights)
        except Exception as error:
            raise InvalidInput(f'the embedding model "{self._model}" cannot be loaded ({error}): {_FIX}') from None

    def _need_transformers(self) -> None:
        if not (find_spec("torch") and find_spec("transformers")):
            fix = "pip install 'quiesce[transformers]', or choose a model that has one"
            raise InvalidInput(f'the embedding model "{self._model}" has no model.onnx: {fix}')

    def _file(self, *names: str) -> str:
        """The first of these that the model has. One that is here already goes before a download."""
        if self._folder.is_dir() or self._model.startswith((".", "/", "~")):
            for path in (self._folder / each for name in names for each in (name, Path(name).name)):
                if path.is_file():
                    return str(path)
            raise InvalidInput(f"{self._folder} holds no {Path(names[0]).name}: {_FIX}")
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        for name in names:
            with suppress(OSError, ValueError):
                return str(hf_hub_download(self._model, name, local_files_only=True))
        print(f"downloading a file of {self._model}, once", file=sys.stderr)
        try:
            for name in names[:-1]:
                with suppress(EntryNotFoundError):
                    return str(hf_hub_download(self._model, name))
            return str(hf_hub_download(self._model, names[-1]))
        except Exception as error:  # the hub's client raises those of its HTTP library too
            raise InvalidInput(
                f'the embedding model "{self._model}" cannot be downloaded ({type(error).__name__}): '
                f"check the network, or {_FIX}"
            ) from None


def _onnx(weights: str) -> _Network:
    import numpy
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # a text is too little work to share, so a batch shares out whole texts
    session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
    wanted = [each.name for each in session.get_inputs()]

    def run(tokens: list[int]) -> Any:
        ids = numpy.array([tokens], numpy.int64)
        inputs = {"input_ids": ids, "attention_mask": numpy.ones_like(ids), "token_type_ids": numpy.zeros_like(ids)}
        return session.run(None, {name: inputs[name] for name in wanted})[0][0]

    return run


def _transformers(weights: str) -> _Network:
    import torch
    from transformers import AutoModel
    from transformers.utils import logging

    logging.disable_progress_bar()
    model = AutoModel.from_pretrained(Path(weights).parent, use_safetensors=True, dtype=torch.float32)

    def run(tokens: list[int]) -> Any:
        with torch.inference_mode():
            return model(torch.tensor([tokens])).last_hidden_state[0].numpy()

    return run
