import random

from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

MODELS = {
    "forest": (RandomForestClassifier, {"max_depth": [3, 6, 12], "random_state": [0]}),
    "neighbours": (KNeighborsClassifier, {"n_neighbors": [1, 5, 15, 45]}),
    "svm": (SVC, {"C": [0.1, 1, 10, 100], "gamma": [0.3, 1, 3]}),
}


def candidates(count, seed):
    chooser = random.Random(seed)
    for _ in range(count):
        name = chooser.choice(sorted(MODELS))
        yield {"model": name, **{key: chooser.choice(v) for key, v in MODELS[name][1].items()}}


def make_model(settings):
    options = dict(settings)
    kind, _ = MODELS[options.pop("model")]
    return make_pipeline(StandardScaler(), kind(**options))
