import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from quiesce import InvalidInput
from quiesce_plugins.context.search._embedder import OnnxEmbedder
from tests.plugins.context.rig import call, need_the_model
from tests.support import kernel_with

# Each memory, and what it is recalled by
MEMORIES = {
    "用户对花生过敏，不能吃任何含花生的食物": ["花生", "过敏"],  # noqa: RUF001
    "用户的猫叫做雪球": ["猫", "雪球", "我的猫叫什么名字"],
    "下个月要去上海出差三天": ["上海", "什么时候出差"],
    "用户每天早上喝一杯咖啡": ["咖啡"],
    "发票要寄到深圳的办公室": ["发票", "深圳 办公室"],
    "用户的女儿正在学习钢琴": ["钢琴"],
    "ユーザーは毎週水曜日にテニスをします": ["テニス", "ﾃﾆｽ", "水曜日"],
    "好きな食べ物はラーメンと寿司です": ["寿司", "ラーメン", "好きな食べ物は何ですか"],
    "来年の春に京都へ引っ越す予定です": ["京都", "引っ越す"],
    "請求書は経理部の田中さんに送ってください": ["田中", "請求書"],
    "飛行機はいつも窓側の席を予約します": ["窓側"],
    "ねこよりもいぬのほうがすきです": ["いぬ"],
    "사용자는 부산에서 살고 있습니다": ["부산"],
    "ผู้ใช้ชอบกินส้มตำมาก": ["ส้มตำ"],
    "ผู้ใช้ทำงานที่เชียงใหม่": ["เชียงใหม่"],
    "Пользователь не переносит достопримечательности": ["ДОСТОПРИМЕЧАТЕЛЬНОСТИ"],
    "Встреча назначена на четверг": ["четверг"],
    "المستخدم يحب القَهْوَة في الصباح": ["القهوة"],
    "उपयोगकर्ता को क्रिकेट पसंद है": ["क्रिकेट"],
    "Der Nutzer wohnt in der Hauptstraße in Zürich": ["Zurich", "HAUPTSTRASSE"],
    "The deploy failed last week because of a timeout, with the code ERR_4021": ["ERR_4021"],
    "ERR_4022": ["ERR_4022"],
}


async def test_an_exact_word_is_found_first_in_any_language():
    need_the_model()
    async with kernel_with(config={"plugin": {"memory": {"enabled": True}}}) as kernel:
        for text in MEMORIES:
            await call(kernel, "remember", text=text)
        for text, queries in MEMORIES.items():
            for query in queries:
                assert text in (await call(kernel, "recall", query=query))[0], query


def test_a_model_with_no_onnx_file_names_the_extra_that_runs_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (tmp_path / name).touch()
    with pytest.raises(InvalidInput, match=r"quiesce\[transformers\]"):
        OnnxEmbedder(str(tmp_path), tmp_path).embed(["rain"])


@pytest.mark.skipif(not find_spec("torch"), reason="needs quiesce[transformers], which is too large for CI")
def test_the_multilingual_model_finds_a_meaning_in_another_language():
    embedder = OnnxEmbedder("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", Path.cwd())
    english, german, other = embedder.embed(["Will it rain tomorrow?", "Regnet es morgen?", "Refund my order."])
    assert english @ german > 0.9 and english @ other < 0.3
