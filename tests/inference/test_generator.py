"""transformers' own `generate` is the oracle."""

import shutil

import numpy as np
import onnx
import pytest
import torch
import transformers as hf
from onnx import TensorProto, helper

import ortlab
from ortlab.inference.decoding import Decoding

PROMPTS = {
    "distilbert/distilgpt2": ["The best way to learn is", "Yesterday"],
    "google-t5/t5-small": [
        "translate English to German: The house is small and very old.",
        "translate English to French: Thank you.",
    ],
}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.slow) for name in PROMPTS])
def real(request, tmp_path_factory):
    causal, folder = "gpt2" in request.param, tmp_path_factory.mktemp("generator")
    model = (hf.AutoModelForCausalLM if causal else hf.AutoModelForSeq2SeqLM).from_pretrained(request.param)
    tokenizer = hf.AutoTokenizer.from_pretrained(request.param, padding_side="left" if causal else "right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    ortlab.export_generator(model, folder)
    batches = [
        tokenizer(PROMPTS[request.param][:count], padding=True, return_tensors="pt") for count in (1, 2)
    ]
    yield model, tokenizer, batches, folder, ortlab.Generator(folder)
    shutil.rmtree(folder)


def test_greedy_tokens_alone_and_in_a_padded_batch(real):
    model, _, batches, folder, bound = real
    unbound = ortlab.Generator(folder, io_binding=False)
    for batch in batches:
        expected = model.generate(**batch, max_new_tokens=16)
        assert bound.generate(**batch, max_new_tokens=16).tolist() == expected.tolist()
        assert torch.equal(unbound.generate(**batch, max_new_tokens=16), expected)


def test_end_tokens_lengths_and_penalty(real):
    model, _, (_, batch), _, generator = real
    end = int(model.generate(**batch, max_new_tokens=3)[0, -1])
    for settings in (
        {"eos_token_id": [end], "pad_token_id": 1, "max_length": 14},
        {"eos_token_id": end, "min_new_tokens": 6, "max_new_tokens": 8, "repetition_penalty": 1.5},
    ):
        assert (
            generator.generate(**batch, **settings).tolist() == model.generate(**batch, **settings).tolist()
        )


def test_seeded_sampling_and_streaming(real):
    _, tokenizer, (batch, _), _, generator = real
    streamer, settings = (
        hf.TextIteratorStreamer(tokenizer),
        {"do_sample": True, "temperature": 2.0, "max_new_tokens": 8},
    )
    first = generator.generate(**batch, seed=1, streamer=streamer, **settings)
    assert "".join(streamer) == tokenizer.decode(first[0])
    assert torch.equal(first, generator.generate(**batch, seed=1, **settings))
    assert not torch.equal(first, generator.generate(**batch, seed=2, **settings))
    with pytest.raises(ortlab.UsageError, match="num_beams"):
        generator.generate(**batch, num_beams=4)


def test_sampling_has_transformers_distribution():
    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    warped = hf.LogitsProcessorList(
        [hf.TemperatureLogitsWarper(0.7), hf.TopKLogitsWarper(6), hf.TopPLogitsWarper(0.9)]
    )(None, logits)
    decoding = Decoding(do_sample=True, temperature=0.7, top_k=6, top_p=0.9)
    drawn = decoding.choose(logits.numpy().repeat(20_000, 0), None, 0, np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(drawn, minlength=12) / 20_000, warped.softmax(1)[0], atol=0.01)
    assert set(drawn) == set(warped[0].isfinite().nonzero().flatten().tolist())


def merge(folder):
    """The two decoders as branches of one If, which is how Optimum merges them."""
    first, later = (
        onnx.load(folder / f"{name}.onnx") for name in ("decoder_model", "decoder_with_past_model")
    )
    names = [output.name for output in first.graph.output]
    branches = {}
    for side, model in {"else_branch": first, "then_branch": later}.items():
        graph, made = model.graph, {output.name for output in model.graph.output}
        stand_in = helper.make_tensor("empty", TensorProto.FLOAT, [0, 2, 1, 8], [])
        graph.node.extend(
            helper.make_node("Constant", [], [name], value=stand_in) for name in names if name not in made
        )
        graph.node.extend(helper.make_node("Identity", [name], [side + name]) for name in names)
        for node in graph.node:
            for ports in (node.input, node.output):
                ports[:] = [f"inner {name}" if name in names else name for name in ports]
        outputs = [helper.make_tensor_value_info(side + name, TensorProto.FLOAT, None) for name in names]
        branches[side] = helper.make_graph(graph.node, side, [], outputs, graph.initializer)
    inputs = [*later.graph.input, helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])]
    merged = helper.make_graph(
        [helper.make_node("If", ["use_cache_branch"], names, **branches)],
        "merged",
        inputs,
        first.graph.output,
    )
    onnx.save(
        helper.make_model(merged, opset_imports=first.opset_import, ir_version=10),
        folder / "decoder_model_merged.onnx",
    )


@pytest.mark.slow
def test_a_merged_decoder(tmp_path):
    torch.manual_seed(0)
    config = hf.T5Config(
        vocab_size=40,
        d_model=16,
        d_kv=8,
        d_ff=24,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
        initializer_factor=5.0,
    )
    model, ids = hf.T5ForConditionalGeneration(config).eval(), torch.randint(2, 40, (3, 6))
    ortlab.export_generator(model, tmp_path)
    merge(tmp_path)
    (tmp_path / "decoder_model.onnx").unlink()
    for binds in (True, False):
        assert (
            ortlab.Generator(tmp_path, binds).generate(ids.numpy(), max_new_tokens=9).tolist()
            == model.generate(ids, max_new_tokens=9).tolist()
        )
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ortlab.FileError, match="not valid JSON"):
        ortlab.Generator(tmp_path)
    with pytest.raises(ortlab.FileError, match="No such file"):
        ortlab.Generator(tmp_path / "nowhere")
