"""One timed training in vlmexp, and the same in a well-tuned TRL."""

import csv
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RANK, ALPHA, LEARNING_RATE = 8, 16, 2e-4


@dataclass(frozen=True)
class Workload:
    model: str
    rows: Path
    epochs: int
    batch_size: int
    dtype: str
    processor: dict[str, Any]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int  # on the GPU if there is one; otherwise resident in the main process
    examples: int
    losses: list[float]  # per step
    hardware: str


def run_vlmexp(workload: Workload, cache: Path, output: Path) -> Measurement:
    import vlmexp

    settings = {
        "model.path": workload.model,
        "model.dtype": workload.dtype,
        **{f"model.processor.{name}": value for name, value in workload.processor.items()},
        "data.train": str(workload.rows),
        "data.val": None,
        "trainer.devices": 1,
        "batch_size": workload.batch_size,
        "trainer.max_epochs": workload.epochs,
        "tuning.r": RANK,
        "tuning.alpha": ALPHA,
        "optim.lr": LEARNING_RATE,
        "optim.schedule": "constant",
        "optim.warmup": 0,
        "cache.dir": str(cache),
        "output_dir": str(output),
    }
    result = vlmexp.train(["logger=none", *(f"{key}={json.dumps(value)}" for key, value in settings.items())])
    with (output / "metrics.csv").open() as file:
        losses = [float(row["train/loss"]) for row in csv.DictReader(file)]
    return _measured(workload, result["train_seconds"], result["examples"], losses)


def run_trl(workload: Workload, workers: int, output: Path) -> Measurement:
    """TRL without checkpointing, evaluation or saving, with a fused optimizer and the loss on answers only."""
    from vlmexp import libraries

    libraries.settle()

    import datasets
    import torch
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    from vlmexp.checkpoint import Checkpoint
    from vlmexp.config.schema import Config, ModelConfig
    from vlmexp.families import open_family
    from vlmexp.hardware import pick_device, pick_dtype
    from vlmexp.tuning.selection import select

    device = pick_device("auto")
    dtype = pick_dtype(workload.dtype, device)
    processor = AutoProcessor.from_pretrained(workload.model, **workload.processor)
    model = AutoModelForImageTextToText.from_pretrained(workload.model, dtype=dtype).to(device)
    family = open_family(Checkpoint.open(workload.model), ModelConfig(processor=workload.processor))
    targets = select(family, model, Config().tuning, Config().quantization).adapted
    del family
    settings = SFTConfig(
        output_dir=str(output),
        per_device_train_batch_size=workload.batch_size,
        num_train_epochs=workload.epochs,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=dtype == torch.bfloat16,
        use_cpu=device.type == "cpu",
        activation_checkpointing=False,
        completion_only_loss=True,
        max_length=None,
        dataloader_num_workers=workers,
        dataloader_persistent_workers=workers > 0,
        dataloader_pin_memory=device.type == "cuda",
        save_strategy="no",
        logging_steps=1,
        report_to="none",
    )
    rows = [_prompt_and_answer(json.loads(line), processor) for line in workload.rows.read_text().splitlines()]
    trainer = SFTTrainer(
        model,
        settings,
        train_dataset=datasets.Dataset.from_list(rows).cast_column("image", datasets.Image(mode="RGB")),
        processing_class=processor,
        peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, lora_dropout=0.0, target_modules=targets),
    )
    start = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - start
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return _measured(workload, seconds, round(trainer.state.epoch * len(rows)), losses)


def _prompt_and_answer(row: dict[str, str], processor: Any) -> dict[str, str]:
    """Rendered here, so that TRL has the same tokens and targets as vlmexp and no template to run at each step."""
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}
    answer = {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]}
    prompt = processor.apply_chat_template([question], add_generation_prompt=True)
    completion = processor.apply_chat_template([question, answer]).removeprefix(prompt).rstrip()
    tokenizer = processor.tokenizer
    if tokenizer("").input_ids and not prompt.startswith(tokenizer.bos_token):  # TRL adds no special tokens
        prompt = tokenizer.bos_token + prompt
    return {"image": row["image"], "prompt": prompt, "completion": completion}


def _measured(workload: Workload, seconds: float, examples: int, losses: list[float]) -> Measurement:
    import torch

    from vlmexp.hardware import dtype_name, peak_memory, pick_device, pick_dtype

    device = pick_device("auto")
    peak = peak_memory(device)
    where = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    hardware = f"{dtype_name(pick_dtype(workload.dtype, device))} on {where}"
    return Measurement(seconds, peak.get("cuda", peak["host"]), examples, losses, hardware)
