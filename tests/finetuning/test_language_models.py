"""transformers and PEFT are the oracles."""

import copy
import json

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from safetensors.numpy import load_file

import ortlab
from support import assert_same, mlp, normal

CONFIGS = {
    "llama": hf.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        tie_word_embeddings=True,
        initializer_range=0.3,
    ),
    "gpt2": hf.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, eos_token_id=2, bos_token_id=1, initializer_range=0.3
    ),
}
TARGETS = {"llama": ["q_proj", "v_proj", "down_proj"], "gpt2": ["c_attn", "c_proj"]}
IDS = torch.tensor([[5, 6, 7, 8, 0, 0], [0, 0, 9, 3, 4, 11], [12, 13, 14, 15, 16, 17]])
INPUTS = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}
LABELS = IDS.masked_fill(IDS == 0, -100)
LABELS[1, 2] = -100  # It would be predicted from padding, which attends to nothing.
BATCH = {**INPUTS, "labels": LABELS}


@pytest.fixture(scope="module", params=CONFIGS)
def exported(request, tmp_path_factory):
    torch.manual_seed(0)
    module, folder = (
        hf.AutoModelForCausalLM.from_config(CONFIGS[request.param]),
        tmp_path_factory.mktemp("lm"),
    )
    ortlab.export_generator(module.eval(), folder)
    return module, folder / "model.onnx", TARGETS[request.param]


def assert_same_logits(model, module):
    ours, seen = ortlab.Session(model, "causal_lm", threads=1).predict(INPUTS)["logits"], (IDS > 0).numpy()
    np.testing.assert_allclose(ours[seen], module(**INPUTS).logits.detach().numpy()[seen], atol=2e-4)


@pytest.mark.slow
def test_the_names_the_loss_and_the_gradients_are_the_modules(exported):
    module, path, _ = exported
    model, theirs = ortlab.load(path), dict(module.named_parameters())
    assert set(model.trainable) == set(theirs)
    session, loss = ortlab.Session(model, "causal_lm", threads=1), module(**BATCH).loss
    for data in ([BATCH], [INPUTS], (INPUTS, LABELS), (INPUTS,)):
        assert session.evaluate(data)["loss"] == pytest.approx(loss.item(), abs=1e-5)
    expected = dict(zip(theirs, torch.autograd.grad(loss, list(theirs.values())), strict=True))
    for name, gradient in session.gradients(BATCH).items():
        linear = isinstance(module.get_submodule(name.rpartition(".")[0]), torch.nn.Linear)
        np.testing.assert_allclose(
            gradient.T if linear else gradient, expected[name], atol=2e-5, err_msg=name
        )


def test_unshifted_labels_under_cross_entropy_warn(exported):
    with pytest.warns(UserWarning, match="causal_lm"):
        ortlab.Session(ortlab.load(exported[1]), "cross_entropy").evaluate([BATCH])


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_from_here_works_in_peft_and_generates_live(exported, tmp_path):
    module, path, (first, *rest) = exported
    model = ortlab.load(path)
    generator = ortlab.Generator(model, threads=1)
    model.add_lora(f"*.{first}.weight", rank=4, alpha=6).add_lora(*(f"*.{n}.weight" for n in rest), rank=2)
    session = ortlab.Session(model, "causal_lm", ortlab.optim.AdamW(0.05), threads=1)
    history = session.fit([BATCH], epochs=5)
    assert history.loss[-1] < history.loss[0] - 0.5
    session.save(tmp_path / "session")
    ortlab.Session.load(tmp_path / "session").model.save_adapter(tmp_path / "adapter")
    tuned = peft.PeftModel.from_pretrained(copy.deepcopy(module), tmp_path / "adapter")
    assert_same_logits(model, tuned)

    prompts = {name: each[1:] for name, each in INPUTS.items()}
    model.save(tmp_path / "tuned.onnx")
    end = int(tuned.generate(**prompts, max_new_tokens=2)[0, -1])
    for settings in ({}, {"eos_token_id": end}):
        expected = tuned.generate(**prompts, **settings)
        for each in (generator, ortlab.Generator(tmp_path / "tuned.onnx", threads=1)):
            assert each.generate(**prompts, **settings).tolist() == expected.tolist()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("settings", [{"alpha_pattern": {"v_proj": 3}}, {"use_rslora": True}])
def test_an_adapter_from_peft_works_here(exported, settings, tmp_path):
    module, path, targets = exported
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False, **settings)
    tuned = peft.get_peft_model(copy.deepcopy(module), config).eval()
    tuned.save_pretrained(tmp_path)
    assert_same_logits(ortlab.load(path).load_adapter(tmp_path), tuned)
    adapted = ortlab.load(path).add_lora(*(f"*.{name}.weight" for name in targets), rank=4)
    assert_same_logits(adapted.load_adapter(tmp_path), tuned)


def test_by_default_a_tied_table_gets_no_adapter(exported):
    model = ortlab.load(exported[1]).add_lora()
    table = next(iter(dict(exported[0].named_parameters())))
    assert len(model.trainable) >= 8 and table.replace("weight", "lora_A") not in model.trainable


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*tie_word_embeddings")
def test_the_adapter_of_a_tied_table_is_two_in_peft(exported, tmp_path):
    module, path, _ = exported
    model = ortlab.load(path).add_lora(next(iter(dict(module.named_parameters()))), rank=2, alpha=3)
    for name in model.trainable:
        model.parameters[name].value = normal(*model.parameters[name].shape) / 3
    model.save_adapter(tmp_path)
    tuned = peft.PeftModel.from_pretrained(copy.deepcopy(module), tmp_path)
    assert_same_logits(model, tuned)
    twin = ortlab.load(path).load_adapter(tmp_path)
    assert_same_logits(twin, tuned)
    assert twin.trainable == model.trainable


ROUND_TRIPS = {
    "embedding": lambda table, layer: {"target_modules": [table, layer]},
    "both ends": lambda table, layer: {"target_modules": [table, "lm_head"], "use_rslora": True},
    "saved head": lambda table, layer: {"target_modules": [layer], "modules_to_save": ["lm_head"]},
    "saved layers": lambda table, layer: {
        "target_modules": [layer],
        "modules_to_save": [table, "o_proj", "attn.c_proj"],
        "bias": "lora_only",
    },
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", ROUND_TRIPS)
def test_a_round_trip_from_peft_keeps_everything(exported, kind, tmp_path):
    module, path, (layer, *_) = exported
    settings = ROUND_TRIPS[kind]("wte" if layer == "c_attn" else "embed_tokens", layer)
    config = peft.LoraConfig(r=2, lora_alpha=3, lora_dropout=0.1, task_type="CAUSAL_LM", **settings)
    tuned = peft.get_peft_model(copy.deepcopy(module), config).eval()
    for each in tuned.parameters():
        each.data += 0.2 * torch.randn_like(each) * each.requires_grad
    tuned.save_pretrained(tmp_path / "first")
    model = ortlab.load(path).load_adapter(tmp_path / "first")
    assert_same_logits(model, tuned)
    assert len(model.trainable) == sum(each.requires_grad for each in tuned.parameters())
    ortlab.Session(model, "causal_lm", threads=1).save(tmp_path / "session")
    ortlab.Session.load(tmp_path / "session").model.save_adapter(tmp_path / "second")
    first, second = (tmp_path / name / "adapter_model.safetensors" for name in ("first", "second"))
    assert_same(load_file(second), load_file(first))
    assert_same_logits(model, peft.PeftModel.from_pretrained(copy.deepcopy(module), tmp_path / "second"))
    again = peft.LoraConfig.from_pretrained(tmp_path / "second")
    assert (again.task_type, again.lora_dropout, again.bias) == ("CAUSAL_LM", 0.1, config.bias)
    model.save(tmp_path / "merged.onnx")
    assert_same_logits(ortlab.load(tmp_path / "merged.onnx"), tuned)


@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 2, "repetition_penalty": 0.5},
        {"min_length": 12, "forced_eos_token_id": 3, "max_length": 14, "eos_token_id": list(range(25))},
        {"suppress_tokens": list(range(20, 35)), "begin_suppress_tokens": list(range(18)), "max_length": 9},
        {"bad_words_ids": [[17, last] for last in range(40)] + [[each] for each in range(5, 25)]},
        {"do_sample": True, "min_p": 1.0, "top_k": None, "max_new_tokens": 4, "max_length": 7},
    ],
)
def test_generation_settings(exported, settings):
    module, path, _ = exported
    prompts = {name: each[1:] for name, each in INPUTS.items()}
    expected = module.generate(**prompts, **settings, pad_token_id=0)
    ours = ortlab.Generator(path, threads=1).generate(**prompts, **settings, pad_token_id=0)
    assert ours.tolist() == expected.tolist()


def test_a_speech_model_is_refused(tmp_path):
    sizes = dict.fromkeys(["encoder_layers", "decoder_layers", "encoder_attention_heads"], 1)
    module = hf.WhisperForConditionalGeneration(hf.WhisperConfig(d_model=6, **sizes))
    with pytest.raises(ortlab.ModelError, match="input_features"):
        ortlab.export_generator(module, tmp_path / "whisper")
    assert not (tmp_path / "whisper").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "base weights"),
        ({"lora_alpha": "8"}, "positive number"),
        ({"alpha_pattern": {"(a*)*b": 1}}, "repeats"),
        (b"cut", "not a safetensors file"),
        (None, "another rank"),
    ],
)
def test_a_refused_adapter_changes_nothing(change, cause, tmp_path):
    mlp().add_lora(rank=2).save_adapter(tmp_path)
    config = tmp_path / "adapter_config.json"
    if isinstance(change, dict):
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
    elif change:
        (tmp_path / "adapter_model.safetensors").write_bytes(change)
    model = mlp().add_lora("w2", rank=3)
    with pytest.raises(ortlab.Error, match=cause):
        model.load_adapter(tmp_path)
    assert model.trainable == ["w2.lora_A", "w2.lora_B"]
