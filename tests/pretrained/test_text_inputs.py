"""Texts, pairs and words as inputs, with transformers' tokenizers as the oracle."""

import dataclasses
import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from text_models import VOCABULARY, encoder_folder, encoder_graph, language_folder, reviews, token_ids, write

TEXTS = ["The cat sat on a mat.", "Dogs ran!"]
HARD = [
    *TEXTS,
    "  two  spaces\tand a tab\n",
    "Émile's naïve café, 東京 🙂",
    "<s> [SEP] <|endoftext|> x",
    "a " * 2000,
]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return encoder_folder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return language_folder(tmp_path_factory.mktemp("talker"))


def preparation_of(folder):
    return ortlab.load(folder).preprocessor.preparation


def assert_as_in_transformers(folder):
    from transformers import AutoTokenizer

    ours, theirs = preparation_of(folder), AutoTokenizer.from_pretrained(folder, padding_side="right")
    ours = dataclasses.replace(ours, tags=False)  # A tagger takes a pair for two words.
    theirs.pad_token = theirs.pad_token or theirs.eos_token
    options = {
        "padding": True,
        "truncation": True,
        "max_length": ours.max_length,
        "return_token_type_ids": True,
    }
    for columns in ([HARD], [HARD, HARD[::-1]]):
        with warnings.catch_warnings(action="ignore"):
            found = ours(columns[0] if len(columns) == 1 else list(zip(*columns, strict=True)))
        expected = theirs(*columns, **options)
        assert {name: ids.tolist() for name, ids in found.items()} == {name: expected[name] for name in found}


def llama_folder(folder, legacy):
    """A tokenizer.json in the early form of Llama 2's, with a normalizer that adds the first space."""
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    learner = tokenizers.SentencePieceBPETokenizer()
    learner.train_from_iterator(
        [*TEXTS, "two spaces and a tab"] * 3, special_tokens=special, show_progress=False
    )
    content = json.loads(learner.to_str())
    content["model"] |= {"byte_fallback": True, "fuse_unk": True}
    content["added_tokens"] = content["added_tokens"][:3]
    tokenizer, n = (
        tokenizers.Tokenizer.from_str(json.dumps(content | {"pre_tokenizer": None})),
        tokenizers.normalizers,
    )
    tokenizer.normalizer = n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)]
    )
    names = {
        "tokenizer_class": "LlamaTokenizer",
        "eos_token": "</s>",
        "legacy": legacy,
        "model_max_length": 64,
    }
    tokenizer.save(str(write(folder, tokenizer_config=names) / "tokenizer.json"))
    onnx.save(encoder_graph(), folder / "model.onnx")
    return folder


@pytest.mark.slow
def test_ids_are_those_of_transformers(folder, tmp_path):
    assert_as_in_transformers(folder)
    for legacy in (False, True):
        assert_as_in_transformers(llama_folder(tmp_path / str(legacy), legacy))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "Xenova/all-MiniLM-L6-v2",
        "dslim/bert-base-NER",  # Cased, and with only a vocab.txt.
        "distilbert/distilgpt2",
        "FacebookAI/roberta-base",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
    ],
)
def test_ids_are_those_of_transformers_for_public_tokenizers(name, tmp_path):
    from huggingface_hub import snapshot_download

    for file in Path(snapshot_download(name, allow_patterns=["*.json", "*.txt"])).glob("*.*"):
        if file.suffix in (".json", ".txt"):
            (tmp_path / file.name).write_bytes(file.read_bytes())
    onnx.save(encoder_graph(), tmp_path / "model.onnx")
    assert_as_in_transformers(tmp_path)


def test_a_batch_is_padded_to_its_longest_text_whatever_the_file_stores(folder):
    feeds = preparation_of(folder)(TEXTS)
    first = token_ids("[CLS]", "the", "cat", "sat", "on", "a", "mat", ".", "[SEP]")
    second = token_ids("[CLS]", "dog", "##s", "ran", "!", "[SEP]", "[PAD]", "[PAD]", "[PAD]")
    np.testing.assert_array_equal(feeds["input_ids"], [*first, *second])
    assert feeds["attention_mask"].sum(1).tolist() == [9, 6]


@pytest.mark.parametrize(
    "form", [tuple, np.array, pd.Series, pl.Series, lambda x: pd.DataFrame({"review": x})]
)
def test_each_container_of_texts_gives_the_same(folder, form):
    model = ortlab.load(folder).replace_head(2)
    expected = ortlab.Predictor(model)(TEXTS)
    np.testing.assert_array_equal(ortlab.Predictor(model)(form(TEXTS)), expected)
    np.testing.assert_allclose(ortlab.Session(model).predict(form(TEXTS)), expected, atol=1e-6)


def test_each_form_of_pairs_gives_the_same(folder):
    first, second = ["the cat", "a"], ["sat", "dog ran"]
    rows, prepare = list(zip(first, second, strict=True)), preparation_of(folder)
    for pairs in (rows, list(map(list, rows)), (first, second), np.array(rows)):
        assert prepare(pairs)["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 1]]


def test_a_run_says_once_how_many_texts_were_cut(folder):
    texts = ["cat " * 14, "cat " * 15, "dog " * 99, *["a film"] * 5]
    session = ortlab.Session(ortlab.load(folder).replace_head(2))
    with pytest.warns(UserWarning) as heard:
        session.fit((texts, [0, 1] * 4), epochs=2, batch_size=2)
    assert [str(each.message) for each in heard] == [
        "2 of 8 texts are longer than the model's 16 tokens, and cut off there."
    ]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a cat", None], "Row 1 holds None"),
        ([float("nan"), "a cat"], "Row 0 holds nan"),
        (["a cat", 7], "Row 1 holds 7"),
        (["a \ud800"], "half of a surrogate pair"),
        ([["a cat", "a dog", "a mat"]], "holds 3 texts"),
    ],
)
def test_what_is_no_text_is_refused(folder, texts, message):
    with pytest.raises(ortlab.DataError, match=message):
        ortlab.Predictor(folder)(texts)


def test_a_step_on_texts_is_the_step_on_their_ids(folder):
    (texts, labels), names = reviews(8), ["bad", "good"]
    ours, theirs = (ortlab.Session(ortlab.load(folder).replace_head(names)) for _ in range(2))
    feeds = preparation_of(folder)(texts)
    for _ in range(2):
        assert ours.step(texts, labels) == pytest.approx(theirs.step(feeds, list(map(names.index, labels))))


def test_the_whole_job_from_a_table_to_a_folder(folder, in_empty_folder):
    texts, labels = reviews(80)
    pd.DataFrame({"id": range(80), "when": "2020-01-01 10:00", "review": texts, "label": labels}).to_csv(
        "r.csv", index=False
    )
    model = ortlab.load(folder).replace_head(["good", "bad"])
    train, validation = ortlab.read_data("r.csv", model, target="label")
    session = ortlab.Session(model, optimizer=ortlab.optim.AdamW(0.05))
    assert session.fit(train, validation, epochs=8).epochs[-1]["val_accuracy"] == 1
    assert session.report(validation).accuracy == 1
    model.quantize().save_pretrained("reviews")
    assert [best["label"] for (best,) in ortlab.Predictor("reviews").classify(texts)] == labels


def test_the_column_of_text_is_chosen_only_if_it_is_the_only_one(folder):
    texts, labels = reviews(20)
    frame, model = (
        pd.DataFrame({"a": texts, "b": texts[::-1], "y": labels}),
        ortlab.load(folder).replace_head(2),
    )
    with pytest.raises(ortlab.DataError, match="several columns of text: 'a', 'b'"):
        ortlab.read_data(frame, model, "y")
    train, _ = ortlab.read_data(frame, model, "y", holdout=0, text=["b", "a"])
    assert list(train[0]) == list(zip(texts[::-1], texts, strict=True))
    assert list(ortlab.read_data(frame, model.copy(), "y", holdout=0)[0][0]) == list(train[0])
    np.testing.assert_array_equal(ortlab.Predictor(model)(frame), ortlab.Predictor(model)(train[0]))


def test_a_column_of_labels_is_not_read_as_half_of_a_pair(folder):
    with pytest.raises(ortlab.DataError, match="several columns of text"):
        ortlab.Predictor(folder)(pd.DataFrame({"label": ["good"], "review": ["a good film"]}))


@pytest.mark.slow
def test_a_data_set_and_a_loader_of_texts_give_the_same_loss(folder):
    import datasets
    from torch.utils.data import DataLoader

    (texts, labels), session = reviews(10), ortlab.Session(ortlab.load(folder).replace_head(["bad", "good"]))
    expected = pytest.approx(session.evaluate((texts, labels)), 1e-5)
    assert session.evaluate(datasets.Dataset.from_dict({"sentence": texts, "label": labels})) == expected
    assert session.evaluate(DataLoader(list(zip(texts, labels, strict=True)), batch_size=4)) == expected


def test_a_language_model_learns_each_text_without_its_padding(talker):
    texts, model = ["the dog ran", "", "a cat"], ortlab.load(talker)
    table = model.parameters["next_token"].value
    logs = table - np.log(np.exp(table).sum(1, keepdims=True))
    steps = token_ids("the", "dog", "a")[0], token_ids("dog", "ran", "cat")[0]
    assert ortlab.Session(model).step(texts) == pytest.approx(-logs[steps].mean())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_language_model_learns_a_text_file(talker, tmp_path, encoding):
    path, model = tmp_path / "book.txt", ortlab.load(talker)
    path.write_bytes(("ann lives in rome !\r\n" * 40).encode(encoding))
    train, validation = ortlab.read_data(path, model)
    assert "".join([*train[0], *validation[0]]) == "ann lives in rome !\n" * 40
    ortlab.Session(model, optimizer=ortlab.optim.AdamW(0.5)).fit(str(path), epochs=5)
    assert ortlab.Generator(model).generate("ann", max_new_tokens=4) == "ann lives in rome !"


def test_a_predictor_takes_no_text_for_the_name_of_a_file(talker, tmp_path):
    (tmp_path / "private.txt").write_text("the cat sat")
    assert ortlab.Predictor(talker)(str(tmp_path / "private.txt")).shape == (1, 1, len(VOCABULARY))


def test_prompts_of_unequal_lengths_each_get_their_own_text(talker):
    generator = ortlab.Generator(talker)
    assert generator.generate(["the  cat", "mat"]) == ["the  cat sat on a mat .", "mat ."]
    assert generator.generate("the", max_new_tokens=2) == "the cat sat"
    with pytest.raises(ortlab.DataError, match="has 13 tokens, and the model reads 12"):
        generator.generate("a " * 13)
    with pytest.raises(ortlab.ModelError, match="no tokenizer"):
        ortlab.Generator(ortlab.load((talker / "model.onnx").read_bytes())).generate("a", eos_token_id=3)


@pytest.fixture(scope="module")
def tagger(folder):
    return ortlab.load(folder).replace_head(["O", "B-PER", "B-LOC", "I-LOC"], pool=False)


@settings(max_examples=25)
@given(
    st.lists(
        st.lists(st.sampled_from(["Bobby", "cats", "in", "x", "Rome!", "\u200b", "new york"]), max_size=12),
        min_size=1,
        max_size=3,
    ).filter(any)
)
def test_each_tag_lands_on_the_first_piece_of_its_word(folder, tagger, sentences):
    oracle = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    oracle.enable_truncation(16)
    oracle.enable_padding()
    with warnings.catch_warnings(action="ignore"):
        feeds, labels = tagger.preprocessor.preparation.with_target(
            sentences, [range(len(s)) for s in sentences]
        )
    for at, encoding in enumerate(oracle.encode_batch(sentences, is_pretokenized=True)):
        words = encoding.word_ids
        assert feeds["input_ids"][at].tolist() == encoding.ids
        assert labels[at].tolist() == [
            -100 if w is None or w in words[:n] else w for n, w in enumerate(words)
        ]


def test_tags_must_match_their_words(tagger):
    with pytest.raises(ortlab.DataError, match="one tag for each"):
        ortlab.Session(tagger.copy()).step([["ann", "ran"], ["bob"]], [["B-PER"], ["B-PER"]])


def test_a_tagger_learns_and_names_each_word(tagger):
    sentences = [["Bobby", "lives", "in", "New", "York"], ["Ann", "ran"], ["in", "Rome", "."]]
    tags = [["B-PER", "O", "O", "B-LOC", "I-LOC"], ["B-PER", "O"], ["O", "B-LOC", "O"]]
    session = ortlab.Session(tagger.copy(), optimizer=ortlab.optim.AdamW(0.1))
    session.fit((sentences, tags), epochs=20)
    predictor = ortlab.Predictor(session.model)
    assert [[each["label"] for each in found] for found in predictor.classify(sentences)] == tags
    assert [each["word"] for each in predictor.classify([["Ann", "ran"]])[0]] == ["Ann", "ran"]
    (found,) = predictor.classify(["Bobby lives in Rome."])
    assert [(each["word"], each["start"], each["label"]) for each in found[::3]] == [
        ("Bobby", 0, "B-PER"),
        ("Rome", 15, "B-LOC"),
    ]


def test_a_language_model_is_validated_on_plain_texts(tmp_path):
    session = ortlab.Session(ortlab.load(language_folder(tmp_path)))
    history = session.fit(["the cat sat", "a dog ran"], ["the dog sat"])
    assert history.epochs[-1]["val_loss"] == pytest.approx(session.evaluate(["the dog sat"])["loss"])
