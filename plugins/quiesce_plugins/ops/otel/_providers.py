"""Who serves a model, by the names of the GenAI conventions. A backend is only a protocol, which many speak."""

from collections.abc import Mapping
from typing import Any

_BY_DOMAIN = {
    "openai.com": "openai",
    "anthropic.com": "anthropic",
    "openai.azure.com": "azure.ai.openai",
    "cognitiveservices.azure.com": "azure.ai.openai",
    "services.ai.azure.com": "azure.ai.inference",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    "cohere.ai": "cohere",
    "deepseek.com": "deepseek",
    "groq.com": "groq",
    "mistral.ai": "mistral_ai",
    "openrouter.ai": "openrouter",
    "perplexity.ai": "perplexity",
    "x.ai": "x_ai",
}
_BY_NAME = {  # as Pydantic AI and other frameworks have them
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "google-gla": "gcp.gemini",
    "google-vertex": "gcp.vertex_ai",
    "grok": "x_ai",
    "mistral": "mistral_ai",
    "openai-chat": "openai",
    "openai-responses": "openai",
    "xai": "x_ai",
}


def provider_and_model(meta: Mapping[str, Any], model: str) -> tuple[str, str]:
    """A server that is not known here is named by its host."""
    name = meta.get("backend", "unknown")
    if name == "pydantic-ai" and ":" in model:
        name, _, model = model.partition(":")
    elif "host" in meta:
        known = (provider for domain, provider in _BY_DOMAIN.items() if f".{meta['host']}".endswith(f".{domain}"))
        name = next(known, meta["host"])
    return _BY_NAME.get(name, name), model
