"""W1's model for Pydantic AI, with either of its ways to be durable."""

import workload
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage


def make_model(flags):
    async def scripted(messages, _):
        last = messages[-1].parts[-1]
        result = last.content if isinstance(last, ToolReturnPart) else None
        arguments = await workload.next_arguments(messages, result, flags.latency_ms)
        part = ToolCallPart("add", arguments, f"call_{len(messages)}") if arguments else TextPart(str(result))
        # Given no usage, it would spend time on counting the history's words, which no real model's class does.
        return ModelResponse([part], usage=RequestUsage(input_tokens=10, output_tokens=5))

    if not flags.loopback:
        return FunctionModel(scripted)
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    provider = AnthropicProvider(api_key=workload.DUMMY_KEY, base_url=workload.loopback_url(flags))
    return AnthropicModel(workload.MODEL, provider=provider, settings={"max_tokens": 1024})
