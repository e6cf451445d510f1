"""The reference for every shortcut: transformers' and PEFT's own code, on one row at a time.

It preprocesses and finds its labels for itself, so that a mistake in vlmexp cannot cancel out.
"""

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor


def as_chat(messages):
    def item(content):
        if isinstance(content, str):
            return {"type": "text", "text": content}
        return {"type": "image", "image": Image.open(content.source).convert("RGB")}

    return [{"role": message.role, "content": list(map(item, message.content))} for message in messages]


class Plain:
    def __init__(self, path, **processor_options):
        self.processor = AutoProcessor.from_pretrained(path, **processor_options)
        self.model = AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32)

    def copy_from(self, model):
        """Take a vlmexp model's adapters, weights and choice of what trains."""
        ours = dict(model.net.named_parameters())
        targets = [name.removesuffix(".lora_A.default.weight") for name in ours if ".lora_A." in name]
        if targets:
            settings = model.net.peft_config["default"]
            get_peft_model(self.model, LoraConfig(r=settings.r, lora_alpha=settings.lora_alpha, target_modules=targets))
        self.model.load_state_dict(model.net.state_dict())
        for name, weight in self.model.named_parameters():
            weight.requires_grad_(ours[name].requires_grad)
        return self

    def inputs(self, messages, prompt=False):
        return self.processor.apply_chat_template(
            as_chat(messages), add_generation_prompt=prompt, tokenize=True, return_dict=True, return_tensors="pt"
        )

    def labelled(self, conversation):
        """An answer is what follows the tokens of its prompt, up to the last special token of its turn."""
        inputs = self.inputs(conversation.messages)
        ids = inputs["input_ids"][0]
        labels = torch.full_like(ids, -100)
        special = {id for id, token in self.processor.tokenizer.added_tokens_decoder.items() if token.special}
        for turn, message in enumerate(conversation.messages):
            if message.role == "assistant":
                start = self.inputs(conversation.messages[:turn], prompt=True)["input_ids"].shape[1]
                end = self.inputs(conversation.messages[: turn + 1])["input_ids"].shape[1]
                while ids[end - 1].item() not in special:
                    end -= 1
                labels[start:end] = ids[start:end]
        return {**inputs, "labels": labels[None]}

    def backward(self, conversations):
        """The mean loss over all targets, whose gradient is left in the weights, and each row's target logits."""
        rows = [self.labelled(conversation) for conversation in conversations]
        counts = [(row["labels"] != -100).sum().item() for row in rows]
        loss, logits = 0.0, []
        for row, count in zip(rows, counts, strict=True):
            output = self.model(**row)
            share = output.loss * count / sum(counts)
            if share.requires_grad:
                share.backward()
            loss += share.item()
            logits.append(output.logits[0, :-1][row["labels"][0, 1:] != -100].detach())
        return loss, logits

    def generate(self, conversation, max_new_tokens, stop_ids):
        inputs = self.inputs(conversation.prompt, prompt=True)
        output = self.model.generate(
            **inputs, do_sample=False, max_new_tokens=max_new_tokens, eos_token_id=list(stop_ids), pad_token_id=0
        )
        return output[0, inputs["input_ids"].shape[1] :].tolist()
