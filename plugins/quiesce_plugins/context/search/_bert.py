"""BERT's forward pass, for a sentence model that is published without an ONNX file. PyTorch would take gigabytes."""

import json
from pathlib import Path
from typing import Any

import numpy
from safetensors.numpy import load_file


class Bert:
    def __init__(self, config_file: str, weights_file: str) -> None:
        self._config = json.loads(Path(config_file).read_text())
        if (kind := self._config.get("model_type")) != "bert" or self._config.get("hidden_act") != "gelu":
            raise ValueError(f'a model of the type "{kind}" needs a model.onnx')
        weights = load_file(weights_file).items()
        self._weights = {name.removeprefix("bert."): each.astype(numpy.float32, copy=False) for name, each in weights}

    def __call__(self, ids: list[int]) -> Any:
        """A vector for each token."""
        word, position, kind = (
            self._weights[f"embeddings.{part}_embeddings.weight"] for part in ("word", "position", "token_type")
        )
        states = self._normalise("embeddings", word[ids] + position[: len(ids)] + kind[0])
        for layer in (f"encoder.layer.{number}" for number in range(self._config["num_hidden_layers"])):
            states = self._add(f"{layer}.attention.output", states, self._attend(f"{layer}.attention.self", states))
            states = self._add(f"{layer}.output", states, _gelu(self._linear(f"{layer}.intermediate.dense", states)))
        return states

    def _attend(self, name: str, states: Any) -> Any:
        heads = len(states), self._config["num_attention_heads"], -1
        query, key, value = (
            self._linear(f"{name}.{part}", states).reshape(heads).swapaxes(0, 1) for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(1, 2) / query.shape[-1] ** 0.5
        shares = numpy.exp(scores - scores.max(-1, keepdims=True))
        return (shares / shares.sum(-1, keepdims=True) @ value).swapaxes(0, 1).reshape(states.shape)

    def _add(self, name: str, states: Any, change: Any) -> Any:
        return self._normalise(name, states + self._linear(f"{name}.dense", change))

    def _linear(self, name: str, states: Any) -> Any:
        return states @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _normalise(self, name: str, states: Any) -> Any:
        spread = numpy.sqrt(states.var(-1, keepdims=True) + self._config["layer_norm_eps"])
        scaled = (states - states.mean(-1, keepdims=True)) / spread
        return scaled * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"]


def _gelu(x: Any) -> Any:
    return 0.5 * x * (1 + numpy.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))
