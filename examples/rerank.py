"""Evaluates a real reranker on shards, and gathers the scores as a DataFrame. It needs torch, transformers and pandas.

meshkit run -n 3 examples/rerank.py
"""

import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import meshkit

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
ANSWERS = {
    "why is the sky blue": "Air scatters short wavelengths of sunlight more than long ones, so the sky looks blue.",
    "how do bees make honey": "Bees collect nectar, add enzymes to it, and fan it in the comb until it thickens.",
    "what causes tides": "The gravity of the moon and the sun pulls the oceans into bulges that move round the earth.",
    "why does bread rise": "Yeast turns sugar into carbon dioxide, and the gluten in the dough traps the gas.",
    "how do vaccines work": "A vaccine shows the immune system a harmless piece of a germ, so it can respond quickly.",
    "what is a leap year": "Every fourth year has an extra day in February, to keep the calendar in step with the sun.",
    "why does iron rust": "Iron reacts with oxygen in the presence of water, and forms a flaky red oxide.",
}


def score(pairs: pd.DataFrame) -> pd.DataFrame:
    inputs = tokenizer(list(pairs["query"]), list(pairs["passage"]), padding=True, return_tensors="pt")
    with torch.no_grad():
        return pairs.assign(score=model(**inputs).logits[:, 0].numpy())


meshkit.init()
tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForSequenceClassification.from_pretrained(MODEL)
rows = [(query, passage, passage == answer) for query, answer in ANSWERS.items() for passage in ANSWERS.values()]
pairs = pd.DataFrame(rows, columns=["query", "passage", "relevant"]).astype({"query": "category"})

# The sampler shuffles, and repeats some rows to give every rank as many. gather_rows undoes both.
index = list(torch.utils.data.DistributedSampler(pairs, meshkit.world_size(), meshkit.rank()))
scores = meshkit.gather_rows(score(pairs.iloc[index]), index, total=len(pairs))

if meshkit.rank() == 0:
    places = scores.groupby("query", observed=True)["score"].rank(ascending=False)
    print(f"MRR = {(1 / places[scores['relevant']]).mean():.3f} over {len(scores)} pairs")
    # Batches of other shapes round differently in the last digits.
    pd.testing.assert_frame_equal(scores, score(pairs), rtol=1e-4, atol=1e-4)
    print("one process alone gets the same")
