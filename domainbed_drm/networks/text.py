"""Turns texts into vectors with a frozen encoder from Hugging Face. No code of the model's is ever run."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_drm.core.errors import InputError, counted, describe, note
from domainbed_drm.core.hub_models import configuration_folder, read_configuration, source_of
from domainbed_drm.core.spec.input_kinds import check_text_encoder_name
from domainbed_drm.core.warm import kept_warm
from domainbed_drm.networks.backbone import RANDOM_WEIGHTS
from domainbed_drm.networks.hugging_face import quiet_transformers, with_weights
from domainbed_drm.runtime.randomness import side_stream

_TOKENS_AT_ONCE = 4096
# Each takes (texts, tokens, features) without padding. The names are those of sentence-transformers.
_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda tokens: tokens[:, 0],
    "max": lambda tokens: tokens.amax(dim=1),
    "mean": lambda tokens: tokens.mean(dim=1),
    "lasttoken": lambda tokens: tokens[:, -1],
}


def text_encoder(hparams: Mapping[str, Any], digest: str = "") -> "TextEncoder":
    """With the `digest` from a model file, it refuses another encoder than the model was trained on."""
    name = hparams["backbone"]
    try:
        check_text_encoder_name(name)
    except ValueError as error:
        raise InputError(f"the backbone {name!r} {error}") from error
    encoder = _opened(name, hparams.get("backbone_weights", ""))
    if digest and digest != encoder.digest:
        raise InputError(f"the text encoder {name} differs from the one that this model was trained on")
    return encoder


@kept_warm
def _opened(name: str, weights: str) -> "TextEncoder":
    try:
        return TextEncoder(name, weights)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"can't open {name} as a text encoder: {describe(error)}") from error


class TextEncoder:
    """Not a module, so that it is in no optimizer, checkpoint or model file. Its weights load when first needed."""

    def __init__(self, name: str, weights: str = ""):
        if weights == RANDOM_WEIGHTS:
            raise InputError("a text encoder is never trained, so it can't have random backbone_weights")
        transformers = quiet_transformers()
        self.name, self._weights, self._source = name, weights, source_of(name, weights)
        folder = configuration_folder(self._source)
        self._config = config = transformers.AutoConfig.from_pretrained(self._source, trust_remote_code=False)
        self._class: Any = transformers.MODEL_MAPPING.get(type(config), None)
        if self._class is None or self._class.main_input_name != "input_ids" or config.is_encoder_decoder:
            raise InputError(f"{name} is no text encoder that transformers knows; its type is {config.model_type}")
        self.poolings, self.normalises = _steps_after_encoder(folder, name)
        self.n_outputs: int = config.hidden_size * len(self.poolings)

        self._tokenizer = transformers.AutoTokenizer.from_pretrained(self._source, trust_remote_code=False)
        own = read_configuration(folder / "sentence_bert_config.json")
        longest = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512))
        self.max_tokens: int = own.get("max_seq_length") or longest
        self._lowers = own.get("do_lower_case", False)
        general = read_configuration(folder / "config_sentence_transformers.json")
        self._prompt = general.get("prompts", {}).get(general.get("default_prompt_name"), "")

    @cached_property
    def digest(self) -> str:
        """Of all that a text's vector depends on."""
        settings = self.poolings, self.normalises, self.max_tokens, self._lowers, self._prompt
        digest = hashlib.sha256(repr((settings, sorted(self._tokenizer.get_vocab().items()))).encode())
        for name, tensor in self._model.named_parameters():
            if not name.startswith("pooler."):
                digest.update(tensor.detach().cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def count_cut(self, texts: Sequence[str]) -> int:
        """How many have more than `max_tokens` tokens, and so lose their end."""
        return sum(len(tokens) > self.max_tokens for tokens in self._tokens(texts, self.max_tokens + 1))

    def note_cut(self, cut: int, total: int) -> None:
        if cut:
            note("cut %s of %s short at %d tokens", f"{cut:,}", counted(total, "text"), self.max_tokens)

    @torch.no_grad()
    def embed(self, texts: Sequence[str], device: torch.device | str = "cpu") -> np.ndarray:
        """A row for each text. A batch holds texts of one length, so that no padding can touch a vector."""
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        tokens, by_length = self._tokens(list(places), self.max_tokens), defaultdict(list)
        for place, own in enumerate(tokens):
            by_length[len(own)].append(place)
        by_length.pop(0, None)  # an empty text, to which this tokenizer adds nothing
        vectors, model = np.zeros((len(places), self.n_outputs), np.float32), self._model.to(device)
        for length, alike in by_length.items():
            size = max(1, _TOKENS_AT_ONCE // length)
            for batch in (alike[start : start + size] for start in range(0, len(alike), size)):
                ids = torch.tensor([tokens[place] for place in batch], device=device)
                hidden = model(input_ids=ids, attention_mask=torch.ones_like(ids)).last_hidden_state
                pooled = torch.cat([_POOLINGS[mode](hidden) for mode in self.poolings], dim=1)
                vectors[batch] = (F.normalize(pooled, dim=1) if self.normalises else pooled).cpu().numpy()
        return vectors[[places[text] for text in texts]]

    def _tokens(self, texts: Sequence[str], most: int) -> list[list[int]]:
        texts = [(self._prompt + text).lower() if self._lowers else self._prompt + text for text in texts]
        return self._tokenizer(texts, truncation=True, max_length=most)["input_ids"] if texts else []

    @cached_property
    def _model(self) -> nn.Module:
        try:
            with side_stream(0):
                return with_weights(self._class, self._config, self._source, self._weights, unused=("pooler.",)).eval()
        except OSError as error:
            raise InputError(f"can't get the weights of {self.name}: {describe(error)}") from error


def _steps_after_encoder(folder: Path, name: str) -> tuple[list[str], bool]:
    """The poolings, and whether to normalise. A model that doesn't say gets its tokens' mean, at length 1."""
    modules = read_configuration(folder / "modules.json")
    if not modules:
        return ["mean"], True
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise InputError(f"{name} has the steps {', '.join(kinds)}; only Transformer, Pooling and Normalize can run")
    pooling = read_configuration(folder / modules[1]["path"] / "config.json")
    switched_on = sorted(key for key, value in pooling.items() if key.startswith("pooling_mode_") and value)
    older = [key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token") for key in switched_on]
    modes = pooling.get("pooling_mode") or older
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not _POOLINGS.keys() >= set(modes) or not pooling.get("include_prompt", True):
        raise InputError(f"{name} must pool all its tokens by {', '.join(_POOLINGS)}, and its pooling is {pooling}")
    return modes, len(kinds) == 3
