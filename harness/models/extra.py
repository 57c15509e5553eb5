"""A GGUF that is loaded beside the model."""

from typing import NamedTuple

from harness.errors import StageError
from harness.models.gguf_file import Model
from harness.schema.model import ExtraModel, Role

_MOST_BLOCKS = 4096


class Extra(NamedTuple):
    role: Role
    model: Model
    scale: float | None = None
    is_in_arguments: bool = False
    """The recipe's own arguments name it, so the harness adds no flag for it."""

    @property
    def recorded(self) -> ExtraModel:
        return ExtraModel(role=self.role, identity=self.model.identity, scale=self.scale)

    @property
    def sees(self) -> bool:
        return self.model.headers[0].metadata.get("clip.has_vision_encoder") is True

    def check_fits(self, model: Model) -> None:
        """llama.cpp only logs a control vector that it cannot apply, and goes on without it."""
        if self.role != "control vector":
            return
        header, kind = model.headers[0], model.identity.architecture
        width, blocks = (header.number(f"{kind}.{key}") or 0 for key in ("embedding_length", "block_count"))
        shapes = {tensor.name: tuple(tensor.shape) for tensor in self.model.headers[0].tensors}
        is_for_a_block = any(f"direction.{number}" in shapes for number in range(1, min(blocks, _MOST_BLOCKS)))
        if not is_for_a_block or any(
            not name.startswith("direction.") or each != (width,) for name, each in shapes.items()
        ):
            summary = f"{self.model.path.name} is no control vector for a model of width {width} with {blocks} blocks"
            raise StageError(
                "model-compatibility", "model", summary, "Make it with llama-cvector-generator and this model."
            )
