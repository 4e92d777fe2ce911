"""The names in `Usage.amounts` that plugins share."""

__all__ = ["COST", "INPUT_TOKENS", "PROMPT_TOKENS", "SPENDER", "TOKENS", "Rates"]

COST = "cost"  # in dollars. A model that has no price records none.
INPUT_TOKENS = "input_tokens"  # those not cached. Every model's reply records it.
PROMPT_TOKENS = (INPUT_TOKENS, "cache_read_tokens", "cache_write_tokens")  # together, the size of the request
SPENDER = "spender:"  # and a handler's name: after a hand-off, the entries that follow are that agent's
TOKENS = (*PROMPT_TOKENS, "output_tokens")

Rates = dict[str, float]  # dollars for one token, by each name in `TOKENS`. Empty for a model that has no price.
