"""A random search over classifiers, with one Ray task for each trial."""

import os
import pickle
import socket
from pathlib import Path

import ray
from search.dataset import load
from search.models import candidates, make_model
from sklearn.model_selection import cross_val_score


@ray.remote
def evaluate(settings):
    features, labels = load()
    accuracy = cross_val_score(make_model(settings), features, labels, cv=5).mean()
    place = f"{socket.gethostname()} gpu={os.environ.get('CUDA_VISIBLE_DEVICES') or '-'}"
    return float(accuracy), place


def fit(trials: int = 8, seed: int = 0):
    ray.init()
    # scikit-learn has no use for a GPU. Asking for one shows how a task is given its own.
    task = evaluate.options(num_gpus=1 if "GPU" in ray.cluster_resources() else 0)
    pending = {task.remote(settings): settings for settings in candidates(trials, seed)}
    scores = []
    for reference, settings in pending.items():
        accuracy, place = ray.get(reference)
        print(f"{accuracy:.3f} on {place}: {settings}")
        scores.append((accuracy, settings))

    accuracy, best = max(scores, key=lambda score: score[0])
    Path("model.pkl").write_bytes(pickle.dumps(make_model(best).fit(*load())))
    return {"accuracy": round(accuracy, 3), **best}
