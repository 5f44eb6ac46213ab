"""`toy`: English, and an invented language that needs its words in another order.

    the red cat sees a dog   ->   miso ruba li  wafo un  vidas
                                  cat  red  the dog  a   sees

Adjectives and articles follow their noun, and the verb comes last.
"""

import numpy as np

ARTICLES = {"the": "li", "a": "un"}
ADJECTIVES = {"red": "ruba", "small": "pika", "old": "vela", "happy": "joya", "green": "zela"}
NOUNS = {
    "cat": "miso",
    "dog": "wafo",
    "bird": "tipo",
    "child": "nino",
    "horse": "kabo",
    "fish": "blubo",
}
VERBS = {"sees": "vidas", "likes": "amas", "follows": "sekas", "hears": "audas", "feeds": "nutas"}
SIZES = {"train": 4000, "val": 200, "test": 200}


def toy_corpus() -> dict[str, tuple[list[str], list[str]]]:
    """Each split's sources and targets. No sentence is there twice."""
    random, words = np.random.RandomState(0), ARTICLES | ADJECTIVES | NOUNS | VERBS

    def phrase() -> list[str]:
        adjectives = random.choice(list(ADJECTIVES), random.randint(3), replace=False)
        return [random.choice(list(ARTICLES)), *adjectives, random.choice(list(NOUNS))]

    corpus: dict[str, str] = {}
    while len(corpus) < sum(SIZES.values()):
        subject, verb, thing = phrase(), random.choice(list(VERBS)), phrase()
        reordered = [*reversed(subject), *reversed(thing), verb]
        corpus[" ".join([*subject, verb, *thing])] = " ".join(words[word] for word in reordered)
    # Shuffled, since the short sentences run out early.
    parts = np.split(random.permutation(list(corpus)), np.cumsum(list(SIZES.values()))[:-1])
    return {
        split: (part.tolist(), [corpus[sentence] for sentence in part])
        for split, part in zip(SIZES, parts, strict=True)
    }
