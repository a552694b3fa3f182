"""Which of a model's products have a LoRA (Hu et al. 2021), as PEFT's config says it."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import pydantic

from disco._src.language.llama import PROJECTIONS, Architecture

_OWNERS = PROJECTIONS | {"q_norm": "self_attn", "k_norm": "self_attn"}


class Lora(NamedTuple):
    rank: int
    scale: float


def module_name(part: str, module: str) -> str:
    """In a checkpoint, such as model.layers.0.mlp.up_proj."""
    words = ["model", part] if part.startswith("layers") else ["model"] * (module != "lm_head")
    return ".".join(filter(None, [*words, _OWNERS.get(module), module]))


class AdapterConfig(pydantic.BaseModel):
    """What is read of PEFT's LoraConfig."""

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: pydantic.PositiveInt
    lora_alpha: pydantic.PositiveFloat
    rank_pattern: dict[re.Pattern[str], pydantic.PositiveInt] = {}
    alpha_pattern: dict[re.Pattern[str], pydantic.PositiveFloat] = {}
    use_rslora: bool = False
    ensure_weight_tying: bool = False
    bias: Literal["none"] = "none"
    # The other ways to start, such as PiSSA and OLoRA, also change the base model's weights.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True
    target_modules: list[str] | re.Pattern[str] = ["q_proj", "v_proj"]
    exclude_modules: list[str] | re.Pattern[str] | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: Literal["layers"] | list[Literal["layers"]] | None = None

    @property
    def layers(self) -> list[int]:
        """Empty if it is on all."""
        given = self.layers_to_transform
        return [given] if isinstance(given, int) else given or []

    def applies_to(self, module: str) -> bool:
        """Whether PEFT would load weights for a module such as model.layers.0.mlp.up_proj."""
        targets = self.target_modules
        if _names(self.exclude_modules or [], module):
            return False
        if isinstance(targets, re.Pattern):
            is_linear = targets.pattern == "all-linear" and module.endswith("_proj")
            return is_linear or _names(targets, module)
        in_layers = not self.layers or any(f".layers.{x}." in module for x in self.layers)
        return module in targets or (in_layers and _names(targets, module))

    def lora_of(self, module: str) -> Lora:
        rank = _first_match(self.rank_pattern, module, self.r)
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return Lora(rank, alpha / (rank**0.5 if self.use_rslora else rank))

    def loras(self, model: Architecture) -> dict[tuple[str, str], Lora]:
        """By part and module."""
        parts = [f"layers.{number}" for number in range(model.num_hidden_layers)]
        places = [(part, module) for part in parts for module in PROJECTIONS]
        places += [("embedding", "embed_tokens"), ("output", "lm_head")]
        names = {place: module_name(*place) for place in places}
        return {place: self.lora_of(x) for place, x in names.items() if self.applies_to(x)}


def _first_match(patterns: Mapping[re.Pattern[str], Any], module: str, default: Any) -> Any:
    fitting = (x for key, x in patterns.items() if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
    return next(fitting, default)


def _names(given: list[str] | re.Pattern[str], module: str) -> bool:
    if isinstance(given, re.Pattern):
        return bool(given.fullmatch(module))
    return any(f".{module}".endswith(f".{name}") for name in given)
