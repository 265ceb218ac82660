"""A method that reads names; it needs transformers. Try: --plugin algorithms/prompts.py --algorithms ERM Prompted"""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModel, AutoTokenizer, logging

from domainbed_drm import Hparam, register_algorithm
from domainbed_drm.algorithms import ERM
from domainbed_drm.algorithms.parts import descend, pooled

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@register_algorithm
class Prompted(ERM):
    """ERM whose features must also predict a text encoder's vector of a prompt such as "a sketch of a dog"."""

    HPARAMS = {"prompt_weight": Hparam(1.0, lambda r: 10 ** r.uniform(-1, 1))}

    def setup(self, run):
        prompts = [f"a {source} of a {name}".replace("_", " ") for source in run.sources for name in run.classes]
        self.register_buffer("vectors", embed(prompts).view(len(run.sources), len(run.classes), -1))
        self.to_text = nn.Linear(self.featurizer.n_outputs, self.vectors.shape[-1])
        self.optimizer.add_param_group({"params": self.to_text.parameters()})

    def update(self, minibatches, unlabeled=None):
        x, y = pooled(minibatches)
        wanted = torch.cat([self.vectors[source, labels] for source, (_, labels) in enumerate(minibatches)])
        features = self.featurizer(x)
        nll = F.cross_entropy(self.classifier(features), y)
        distance = 1 - F.cosine_similarity(self.to_text(features), wanted).mean()
        descend(self.optimizer, nll + self.hparams["prompt_weight"] * distance)
        return {"loss": nll.detach(), "distance": distance.detach()}


@torch.no_grad()
def embed(texts):
    logging.disable_progress_bar()
    tokenize, encoder = AutoTokenizer.from_pretrained(TEXT_ENCODER), AutoModel.from_pretrained(TEXT_ENCODER)
    return torch.cat([encoder(**tokenize(text, return_tensors="pt")).last_hidden_state.mean(dim=1) for text in texts])
