"""SmolVLM, SmolVLM2 and Idefics3: square tiles, a SigLIP tower and a pixel-shuffle connector."""

from transformers import PreTrainedModel

from vlmexp.batch import Tensors
from vlmexp.families.base import Stage
from vlmexp.families.native import NativeFamily
from vlmexp.images import ImageRef


class Idefics3(NativeFamily):
    model_types = ("idefics3", "smolvlm")
    parts = {
        "vision": ("model.vision_model",),
        "connector": ("model.connector",),
        "language": ("model.text_model", "lm_head"),
    }

    def image_text(self, image: ImageRef) -> str:
        image_processor = self.processor.image_processor
        if not image_processor.do_resize:  # its arithmetic assumes resizing
            return super().image_text(image)
        _, rows, columns = image_processor.get_number_of_image_patches(image.size[1], image.size[0])
        return self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)

    def stages(self, model: PreTrainedModel) -> list[Stage]:
        def tower(tiles: Tensors) -> Tensors:
            return {"hidden": model.model.vision_model(tiles["pixels"]).last_hidden_state}

        def connector(tiles: Tensors) -> Tensors:
            return {"embeds": model.model.connector(tiles["hidden"])}

        return self.two_stages(tower, connector)
