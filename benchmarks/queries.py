"""Queries and documents for a reranker, made from a file of sentences.

A query is the few rarest words of one sentence, in their order. Its documents are the sentences that TF-IDF
finds for it, as the first stage of a search engine would, in random order.
"""

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

QUERY_WORDS = (3, 6)  # the fewest and the most
MIN_SENTENCES = 5  # a word of a query occurs in at least so many sentences


def queries_from(sentences: list[str], count: int, n_documents: int) -> list[tuple[str, list[str]]]:
    """Return `count` different queries, each with its `n_documents` different documents."""
    rng = np.random.default_rng(0)
    sentences = list({sentence.lower(): sentence for sentence in sentences}.values())
    index = TfidfVectorizer(stop_words="english", min_df=MIN_SENTENCES, sublinear_tf=True)
    by_word = index.fit_transform(sentences).T.tocsr()
    rarity = dict(zip(index.get_feature_names_out(), index.idf_, strict=True))
    words_of = index.build_analyzer()
    found: dict[str, list[str]] = {}
    for number in rng.permutation(len(sentences)):
        words = [word for word in dict.fromkeys(words_of(sentences[number])) if word in rarity]
        length = rng.integers(*QUERY_WORDS, endpoint=True)
        if len(words) < length:
            continue
        rarest = sorted(words, key=rarity.get)[-length:]
        query = " ".join(word for word in words if word in rarest)
        matches = (index.transform([query]) @ by_word).toarray()[0]
        best = np.argsort(-matches, kind="stable")[:n_documents]
        found[query] = [sentences[document] for document in rng.permutation(best)]
        if len(found) == count:
            break
    return list(found.items())
