"""The reasons that providers give for the end of a reply, as the frameworks pass them on."""

import pytest
from google.genai.types import FinishReason

from quiesce.adapters import stop_for


def test_of_gemini_s_reasons_only_a_plain_stop_is_a_whole_answer():
    whole = {reason.value for reason in FinishReason if stop_for(reason.value) == "end"}
    assert whole == {"STOP", "FINISH_REASON_UNSPECIFIED"}


@pytest.mark.parametrize(
    ("reason", "stop"),
    [
        ("MODEL_ARMOR", "refusal"),
        ("IMAGE_SAFETY", "refusal"),
        ("model_length", "max_tokens"),
        ("server_timeout", "max_tokens"),
        ("schema_enforcement_failed", "max_tokens"),
        ("end_turn", "end"),
        ("COMPLETE", "end"),
    ],
)
def test_a_reply_that_a_provider_has_ended_early_is_no_whole_answer(reason, stop):
    assert stop_for(None, reason) == stop
