"""The config that DeepSpeed gets: vlmexp's own, or the user's with its "auto" values filled in."""

import copy
from typing import Any

import torch

from vlmexp.config.schema import Config
from vlmexp.errors import VlmexpError


def deepspeed_config(config: Config, stage: int, dtype: torch.dtype, width: int) -> dict[str, Any]:
    """`width` is the decoder's hidden size, from which transformers derives bucket sizes too."""
    settings = copy.deepcopy(config.strategy.deepspeed) or {"zero_optimization": {"stage": stage}}
    _take_out_what_vlmexp_decides(settings, config, dtype)
    zero = settings["zero_optimization"]
    sizes = {
        "reduce_bucket_size": width * width,
        "stage3_prefetch_bucket_size": int(0.9 * width * width),
        "stage3_param_persistence_threshold": 10 * width,
        # About two layers. DeepSpeed's defaults would keep a billion parameters gathered on every rank.
        "stage3_max_live_parameters": 24 * width * width,
        "stage3_max_reuse_distance": 24 * width * width,
    }
    for name, size in sizes.items():
        if zero.get(name, "auto") == "auto" and (stage == 3 or not name.startswith("stage3")):
            zero[name] = size
    if stage == 1:  # it reduces once, at the end of a step, so there is nothing to overlap
        zero["overlap_comm"] = False
    if config.strategy.offload:
        for name in ("offload_optimizer", "offload_param")[: 2 if stage == 3 else 1]:
            zero.setdefault(name, {"device": "cpu", "pin_memory": torch.cuda.is_available()})
    return _without_auto(settings) | {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # a step ends when vlmexp says so, after any number of passes
        "gradient_clipping": config.optim.max_grad_norm or 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _take_out_what_vlmexp_decides(settings: dict[str, Any], config: Config, dtype: torch.dtype) -> None:
    """A strategy must not change the result, so these may only be "auto" or agree with vlmexp's settings."""
    optim = config.optim
    optimizer, scheduler = settings.pop("optimizer", {}), settings.pop("scheduler", {})
    ours = {"lr": optim.lr, "betas": list(optim.betas), "eps": optim.eps, "weight_decay": optim.weight_decay}
    given = [
        ("train_batch_size", settings.pop("train_batch_size", "auto"), config.batch_size, "batch_size"),
        *(
            (name, settings.pop(name, "auto"), 1, "batch_size and trainer.micro_batch_tokens")
            for name in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        ),
        (
            "gradient_clipping",
            settings.pop("gradient_clipping", "auto"),
            optim.max_grad_norm or 0,
            "optim.max_grad_norm",
        ),
        ("bf16.enabled", settings.pop("bf16", {}).get("enabled", "auto"), dtype == torch.bfloat16, "model.dtype"),
        ("fp16.enabled", settings.pop("fp16", {}).get("enabled", "auto"), dtype == torch.float16, "model.dtype"),
        ("optimizer.type", optimizer.get("type", "auto").lower(), "adamw", "optim.name"),
        *(
            (f"optimizer.params.{name}", optimizer.get("params", {}).get(name, "auto"), value, f"optim.{name}")
            for name, value in ours.items()
        ),
        *(
            (f"scheduler.params.{name}", value, "auto", "optim.schedule and optim.warmup")
            for name, value in scheduler.get("params", {}).items()
        ),
    ]
    for name, value, expected, setting in given:
        if value not in ("auto", expected):
            raise VlmexpError(f'strategy.deepspeed sets {name} to {value}. Make it "auto", and use {setting}.')


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    """Any other "auto" leaves the choice to DeepSpeed."""
    return {k: _without_auto(v) if isinstance(v, dict) else v for k, v in settings.items() if v != "auto"}
