"""Fine-tunes a small Hugging Face model to tell a job that failed from one that went well.

    pip install -e ../textkit -e .
    bundle ship tuner.train:fit

The model travels by itself, so the compute nodes need no network.
"""

from importlib import resources

import textkit
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def fit(epochs: int = 8, model: str = "sentence-transformers/all-MiniLM-L6-v2"):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lines = resources.files("tuner").joinpath("data/messages.csv").read_text().splitlines()
    texts, labels = textkit.read_labelled(lines)
    inputs = AutoTokenizer.from_pretrained(model)(texts, padding=True, return_tensors="pt")
    network = AutoModelForSequenceClassification.from_pretrained(model).to(device).train()
    optimizer, losses = torch.optim.AdamW(network.parameters(), 2e-4), []
    for epoch in range(epochs):
        loss = network(**inputs.to(device), labels=torch.tensor(labels, device=device)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print(f"epoch {epoch}: loss {losses[-1]:.3f}")
    network.save_pretrained("tuned")
    return {"device": device, "first_loss": losses[0], "last_loss": losses[-1]}


if __name__ == "__main__":
    print(fit())
