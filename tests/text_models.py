"""Tiny text models in the Hub's layout, for tests that must not download one."""

import json

import numpy as np
import onnx
import tokenizers

from support import graph, normal

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = "the a cat dog sat ran on mat good bad film was in met lives ann bob rome oslo new york . !".split()
VOCABULARY = [*SPECIAL, *WORDS, "##s", "##by", "##a"]
WIDTH = 8
# One layer of attention, so that padding would change the result if the mask did not hide it.
_ENCODER = """g (int64[batch, length] input_ids, int64[batch, length] attention_mask,
       int64[batch, length] token_type_ids) => (float[batch, length, 8] last_hidden_state)
    <int64[1] one = {1}, float unit = {1}, float far = {-1e9}> {
    words = Gather(word_table, input_ids)  sides = Gather(side_table, token_type_ids)  x = Add(words, sides)
    q = MatMul(x, query)  k = Transpose<perm=[0, 2, 1]>(x)  raw = MatMul(q, k)
    shown = Cast<to=1>(attention_mask)  hidden = Sub(unit, shown)  gap = Mul(hidden, far)
    bias = Unsqueeze(gap, one)  masked = Add(raw, bias)  shares = Softmax(masked)
    mixed = MatMul(shares, x)  added = MatMul(mixed, value)  last_hidden_state = Add(x, added) }"""
_BIGRAM = f"""g (int64[batch, length] input_ids) => (float[batch, length, {len(VOCABULARY)}] logits) {{
    logits = Gather(next_token, input_ids) }}"""


def write(folder, **settings):
    """Each keyword is a JSON file."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def encoder_graph():
    shapes = {"word_table": (len(VOCABULARY), WIDTH), "side_table": (2, WIDTH), "query": (WIDTH, WIDTH)}
    weights = {name: normal(*shape) / 2 for name, shape in shapes.items()}
    return graph(_ENCODER, **weights, value=normal(WIDTH, WIDTH, seed=1) / 4)


def encoder_folder(folder, longest=16):
    """As in some real repositories, its tokenizer.json has a padding and a truncation stored."""
    tokenizer = tokenizers.BertWordPieceTokenizer({word: at for at, word in enumerate(VOCABULARY)})
    tokenizer.enable_padding(length=12)
    tokenizer.enable_truncation(6)
    config = {"model_type": "bert", "architectures": ["BertModel"], "max_position_embeddings": longest}
    write(folder, config=config, tokenizer_config={"tokenizer_class": "BertTokenizer", "pad_token": "[PAD]"})
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "onnx").mkdir(exist_ok=True)
    onnx.save(encoder_graph(), folder / "onnx/model.onnx")
    return folder


def language_folder(folder, sentence="the cat sat on a mat ."):
    """A model that says `sentence` from any of its words on, and then ends."""
    ids = [*map(VOCABULARY.index, sentence.split()), VOCABULARY.index("[SEP]")]
    table = normal(len(VOCABULARY), len(VOCABULARY)) / 10
    table[ids[:-1], ids[1:]] = 5
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(VOCABULARY, range(99), strict=False)), "[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIAL)
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_positions": 12}
    write(folder, config=config | {"eos_token_id": ids[-1], "pad_token_id": -1})
    tokenizer.save(str(folder / "tokenizer.json"))
    onnx.save(graph(_BIGRAM, next_token=table), folder / "model.onnx")
    return folder


def token_ids(*words):
    return np.array([[VOCABULARY.index(word) for word in words]])


def reviews(count=48):
    """Texts of unequal lengths, whose class one word decides."""
    random = np.random.default_rng(0)
    labels = random.choice(["bad", "good"], count).tolist()
    fillers = (random.choice(WORDS[:8], random.integers(1, 6)) for _ in labels)
    return [" ".join([*own, label, "film"]) for own, label in zip(fillers, labels, strict=True)], labels
