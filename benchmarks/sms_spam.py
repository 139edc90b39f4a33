"""The accuracy of the four lines from a table of messages to an int8 folder, on the SMS Spam Collection.

python benchmarks/sms_spam.py SMSSpamCollection [MESSAGES]

The file is Almeida and Hidalgo's, from the UCI repository: a label, a tab and a message on each line.
MESSAGES limits how many are trained on. The same fifth is held out whatever that is.
"""

import csv
import sys
import tempfile
from pathlib import Path

import ortlab

with tempfile.TemporaryDirectory() as folder:
    table, shipped = Path(folder, "messages.csv"), Path(folder, "spam")
    with open(sys.argv[1], encoding="utf-8") as lines, table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [("label", "message"), *(line.rstrip("\n").split("\t", 1) for line in lines)]
        )

    model = ortlab.load("hf://Xenova/all-MiniLM-L6-v2").replace_head(["ham", "spam"]).add_lora()
    train, (texts, labels) = ortlab.read_data(table, model, target="label")
    most = int(sys.argv[2]) if sys.argv[2:] else None
    ortlab.Session(model).fit((train[0][:most], train[1][:most]), epochs=2)
    model.quantize().save_pretrained(shipped)
    answers = [best["label"] for (best,) in ortlab.Predictor(shipped).classify(texts)]

    print(
        f"The int8 folder is right on {(labels == answers).mean():.2%} of {len(texts):,} held-out messages."
    )
    if most is None:
        print(ortlab.compare({"float": model, "int8": shipped}, (texts, labels)))
