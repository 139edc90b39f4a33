"""Real models from the Hub, against the libraries that they were published for."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ortlab
from chromium_driver import program
from support import run_plain

pytestmark = pytest.mark.slow
MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
MESSAGES = {
    "spam": [
        "WIN a free cruise, call now!",
        "Claim your cash prize today",
        "Cheap loans, reply YES",
        "Free ringtones",
    ],
    "ham": ["Are we still on for lunch?", "Running late, sorry", "Mum says hi 🙂", "Can you pick up milk?"],
}
NEW_MESSAGES = ["You have won a prize", "See you at the café at six"]
IN_JAVASCRIPT = """
import { env, pipeline } from "@huggingface/transformers";
env.allowRemoteModels = false;
const [task, folder, ...samples] = process.argv.slice(1);
const classify = await pipeline(task, folder);
for (const sample of samples) console.log(JSON.stringify(await classify(sample, { top_k: 2 })));
"""


def photo(name):
    import skimage.data

    return str(Path(skimage.data.__file__).with_name(name))


def assert_same_entries(ours, theirs, tolerance):
    assert [[each["label"] for each in row] for row in ours] == [
        [each["label"] for each in row] for row in theirs
    ]
    scores = [[[each["score"] for each in row] for row in side] for side in (ours, theirs)]
    np.testing.assert_allclose(*scores, atol=tolerance)


@pytest.fixture(scope="module")
def transformers_js(tmp_path_factory):
    project, npm, node = tmp_path_factory.mktemp("node"), program("npm"), program("node")
    install = [
        npm,
        "install",
        "--silent",
        "--ignore-scripts",
        "--prefix",
        project,
        "@huggingface/transformers@4.3",
    ]
    subprocess.run(install, check=True, timeout=600)

    def classify(task, folder, samples):
        command = [node, "--input-type=module", "-e", IN_JAVASCRIPT, task, folder, *samples]
        lines = subprocess.run(command, cwd=project, check=True, stdout=subprocess.PIPE, timeout=300).stdout
        return [json.loads(line) for line in lines.splitlines()]

    return classify


def test_transformers_js_gives_a_tuned_folders_scores(transformers_js, tmp_path):
    model = ortlab.load(MINILM).replace_head(["ham", "spam"]).add_lora()
    data = [text for texts in MESSAGES.values() for text in texts], ["spam"] * 4 + ["ham"] * 4
    ortlab.Session(model, optimizer=ortlab.optim.AdamW(1e-3)).fit(data, epochs=6)
    # Another runtime rounds an activation to the next integer now and then.
    for name, saved, tolerance in (("float", model, 1e-5), ("int8", model.quantize(), 0.01)):
        saved.save_pretrained(tmp_path / name)
        ours = ortlab.Predictor(tmp_path / name).classify(NEW_MESSAGES, top=2)
        assert [row[0]["label"] for row in ours] == ["spam", "ham"]
        assert_same_entries(
            ours, transformers_js("text-classification", tmp_path / name, NEW_MESSAGES), tolerance
        )


def test_resnet_gives_the_labels_of_pipeline_and_of_transformers_js(transformers_js, tmp_path):
    from transformers import pipeline

    photos = [photo("chelsea.png"), photo("coffee.png")]
    ortlab.load("hf://microsoft/resnet-50").save_pretrained(tmp_path)
    ours = ortlab.Predictor(tmp_path).classify(photos, top=2)
    assert_same_entries(ours, pipeline("image-classification", "microsoft/resnet-50")(photos, top_k=2), 0.02)
    # It resizes with another library.
    theirs = transformers_js("image-classification", tmp_path, photos)
    assert [row[0]["label"] for row in theirs] == [row[0]["label"] for row in ours]


def test_a_sentence_transformer_gives_its_own_embeddings():
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*NEW_MESSAGES, "long and longer " * 100]
    with pytest.warns(UserWarning, match="1 of 3 texts is longer than the model's 256 tokens"):
        ours = ortlab.Predictor(f"hf://{name}")(texts)
    np.testing.assert_allclose(ours, SentenceTransformer(name).encode(texts), atol=1e-5)


def tagged_sentences(count, people, places, seed):
    """Made up from templates. The held-out part has other names, which only their meaning can tag."""
    forms = ["P flew to L on Monday", "In L , nobody knew P", "We saw P", "We saw L", "L was too much for P"]
    random, sentences, tags = np.random.default_rng(seed), [], []
    for form in random.choice(forms, count):
        sentences.append([]), tags.append([])
        for part in form.split():
            kind, names = {"P": ("PER", people), "L": ("LOC", places)}.get(part, ("", [part]))
            for at, word in enumerate(str(random.choice(names)).split()):
                sentences[-1].append(word), tags[-1].append(f"{'I' if at else 'B'}-{kind}" if kind else "O")
    return sentences, tags


def test_the_job_of_tagging_words(tmp_path):
    people = ["Maria", "Tom Becker", "Aisha Okonkwo", "Peter", "Linda Marsh", "Kenji", "Olga Petrova", "Sam"]
    places = ["Paris", "New York", "Reykjavik", "Peru", "South Africa", "Kathmandu", "San Diego", "Egypt"]
    train = tagged_sentences(160, people, places, 0)
    validation = tagged_sentences(
        40, ["Laura", "David Lindqvist", "Anna Kowalski"], ["Lisbon", "New Zealand", "Kenya"], 1
    )

    model = ortlab.load(MINILM).replace_head(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"], pool=False).add_lora()
    session = ortlab.Session(model, optimizer=ortlab.optim.AdamW(3e-3))
    before = session.evaluate(validation)["f1"]
    after = session.fit(train, validation, epochs=3, batch_size=16).epochs[-1]["val_f1"]
    model.save_pretrained(tmp_path)

    assert before < 0.3 and after > 0.9
    feeds = model.preprocessor.preparation(validation[0])
    np.testing.assert_allclose(
        *run_plain(tmp_path / "onnx/model.onnx", **feeds), session.predict(feeds), atol=1e-3
    )
    (found,) = ortlab.Predictor(tmp_path).classify(["Laura flew to New Zealand"])
    assert [each["label"] for each in found] == ["B-PER", "O", "O", "B-LOC", "I-LOC"]
