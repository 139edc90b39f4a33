"""Decoders as onnxruntime-genai's builder writes them, and folders as the Hub holds them."""

import json

import numpy as np
import onnx
import pytest

import ortlab
from ortlab.graph import writing
from ortlab.inference.served import _open_by_path
from support import graph, normal, run_plain

DECODER = """g (int64[B, S] input_ids, int64[B, L] attention_mask,
       float[B, 1, P, 16] "past_key_values.0.key", float[B, 1, P, 16] "past_key_values.0.value")
    => (float[B, S, 20] logits, float[B, 1, L, 16] "present.0.key", float[B, 1, L, 16] "present.0.value")
    <int64[1] axis = {1}, int64 one = {1}> {
    count = ReduceSum(attention_mask, axis)  last = Sub(count, one)  lengths = Cast<to=6>(last)
    shape = Shape(attention_mask)  width = Gather(shape, one)  total = Cast<to=6>(width)
    e = Gather("model.embed_tokens.weight", input_ids)
    n = SimplifiedLayerNormalization(e, "model.layers.0.input_layernorm.weight")
    qkv = com.microsoft.MatMulNBits<K=32, N=64, bits=4, block_size=32>(
        n, "model.layers.0.attn.qkv_proj.MatMul.weight_Q4", scales)
    a, "present.0.key", "present.0.value" =
        com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>(
            qkv, , , "past_key_values.0.key", "past_key_values.0.value", lengths, total, cos_table, sin_table)
    h = com.microsoft.SkipSimplifiedLayerNormalization(a, e, "model.norm.weight")
    logits = MatMul(h, "lm_head.MatMul.weight")
}"""
ANGLES = np.arange(40)[:, None] * np.geomspace(1, 0.01, 8)
EMPTY = {f"past_key_values.0.{role}": np.zeros((1, 1, 0, 16), np.float32) for role in ("key", "value")}


def decoder():
    return graph(
        DECODER,
        17,
        scales=normal(64) / 8,
        cos_table=np.float32(np.cos(ANGLES)),
        sin_table=np.float32(np.sin(ANGLES)),
        **{
            "model.embed_tokens.weight": normal(20, 32),
            "model.layers.0.input_layernorm.weight": 1 + normal(32) / 8,
            "model.layers.0.attn.qkv_proj.MatMul.weight_Q4": np.uint8(abs(normal(64, 1, 16)) * 999 % 256),
            "model.norm.weight": 1 + normal(32, seed=1) / 8,
            "lm_head.MatMul.weight": normal(32, 20) / 4,
        },
    )


def logits(tokens):
    ids = np.array([tokens])
    return run_plain(decoder(), input_ids=ids, attention_mask=np.ones_like(ids), **EMPTY)[0][0]


def greedy(tokens, count):
    """Without a cache and without padding."""
    return tokens if not count else greedy([*tokens, int(logits(tokens)[-1].argmax())], count - 1)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "onnx").mkdir()
    onnx.save(decoder(), tmp_path / "onnx/model_q4.onnx")
    return tmp_path


def configure(folder, name="generation_config", **settings):
    (folder / f"{name}.json").write_text(json.dumps(settings))


def test_a_padded_batch_gives_what_each_row_gives_alone(folder):
    prompts = [[5, 6], [1, 2, 3, 4], [7, 8]]
    ids = np.array([[0] * (4 - len(prompt)) + prompt for prompt in prompts])
    expected = [[0] * (4 - len(prompt)) + greedy(prompt, 5) for prompt in prompts]
    configure(folder, max_new_tokens=5, pad_token_id=0)
    for source in (folder, folder / "onnx/model_q4.onnx", ortlab.load(folder / "onnx/model_q4.onnx")):
        assert ortlab.Generator(source, threads=1).generate(ids).tolist() == expected


def test_training_takes_padding_on_the_right_only(tmp_path):
    model, ids = ortlab.load(decoder()).add_lora("*qkv_proj*"), np.array([[5, 6, 7, 0], [1, 2, 3, 4]])
    session = ortlab.Session(model, "causal_lm", ortlab.optim.AdamW(0.02), threads=1)
    losses = [
        np.log(np.exp(scores).sum()) - scores[following]
        for row in ([5, 6, 7], [1, 2, 3, 4])
        for scores, following in zip(logits(row), row[1:], strict=False)
    ]
    batch = {"input_ids": ids, "attention_mask": ids > 0}
    assert session.step(batch) == pytest.approx(np.mean(losses), abs=1e-5)
    assert session.check_gradients({"input_ids": ids}).ok
    with pytest.raises(ortlab.DataError, match="padding_side"):
        session.step({name: each[:, ::-1] for name, each in batch.items()})
    model.save_adapter(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["target_modules"] == ["model.layers.0.self_attn.qkv_proj"]


def test_config_json_speaks_only_where_there_is_no_generation_config(folder):
    first = greedy([5], 1)[-1]
    configure(folder, "config", eos_token_id=first, hidden_size=32)
    assert ortlab.Generator(folder).generate([[5]]).tolist() == [[5, first]]
    configure(folder, max_new_tokens=3)
    assert ortlab.Generator(folder).generate([[5]]).tolist() == [greedy([5], 3)]


@pytest.mark.parametrize("setting", [{"typical_p": 0.5}, {"num_beams": 2}, {"from_the_future": 0}])
def test_a_setting_that_is_not_followed_is_named(folder, setting):
    configure(folder, use_cache=True, guidance_scale=1.0, **setting)
    with pytest.warns(UserWarning, match=f"sets '{next(iter(setting))}', which"):
        ortlab.Generator(folder).generate([[5]], max_new_tokens=1)
    with pytest.raises(ortlab.UsageError, match="does not take"):
        ortlab.Generator(folder).generate([[5]], **setting)


def test_a_file_that_is_too_new_for_the_runtime(folder):
    model = decoder()
    model.ir_version, model.opset_import[0].version = onnx.IR_VERSION, onnx.defs.onnx_opset_version()
    onnx.save(model, folder / "onnx/model_q4f16.onnx", save_as_external_data=True, size_threshold=100)
    generator = ortlab.Generator(folder / "onnx/model_q4f16.onnx")
    assert generator.generate([[5, 6]], max_new_tokens=4).tolist() == [greedy([5, 6], 4)]
    with pytest.warns(UserWarning, match="'model_q4.onnx', 'model_q4f16.onnx'. The first"):
        ortlab.Generator(folder)


def test_a_large_file_of_a_newer_ir_version(folder, monkeypatch):
    monkeypatch.setattr(writing, "EXTERNAL_ABOVE", 100)
    model, path = decoder(), folder / "model.onnx"
    model.ir_version = onnx.IR_VERSION
    onnx.save(model, path, save_as_external_data=True, size_threshold=100)
    server = _open_by_path(path, model, (True, "cpu", 1))
    assert server.outputs[0] == "logits"
    assert ortlab.Generator(folder).generate([[5, 6]], max_new_tokens=4).tolist() == [greedy([5, 6], 4)]


def test_a_live_model_without_settings_asks_for_its_end_tokens():
    with pytest.warns(UserWarning, match="eos_token_id"):
        ortlab.Generator(ortlab.load(decoder())).generate([[5]], max_new_tokens=1)
