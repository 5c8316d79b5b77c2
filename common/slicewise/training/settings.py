"""Every setting of a training run. A template's recipe sets some, and the user may set any."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from slicewise.plan.records import Record
from slicewise_data.core.text import as_list


class Settings(Record):
    """Each field is also an option of `slicewise train`."""

    seed: NonNegativeInt = Field(0, description="seeds the weights and the sampling")
    split_seed: NonNegativeInt = Field(0, description="seeds the choice of validation patients")
    fold: NonNegativeInt | None = Field(None, description="validate on this fold, counted from 0")
    folds: int = Field(5, ge=2, description="the number of folds")
    structures: list[str] | None = Field(None, description="train only these structures, or those of a structures.csv")
    channels: list[str] | None = Field(None, description="the series of each study to learn from, as in T1,T2 or CT,PT")
    missing: Literal["unknown", "background"] = Field("unknown", description="what a structure not drawn in a case is")
    unlabelled: str | None = Field(None, description="scans without labels to learn from too: any input of segment")
    all_cases: bool | None = Field(None, description="learn from the validation cases too, once they are scored")
    cache_dir: Path | None = Field(None, description="where prepared scans are kept")
    licence: str | None = Field(None, description="of the weights; by default the data set's")
    credit: str | None = Field(None, description="for the data, repeated in the model card")

    pretrained: bool | Path = Field(True, description="ImageNet weights: true, false or a file")
    finetune: str | None = Field(None, description="start from this trained model")
    priors: bool = Field(True, description="start the outputs at the classes' frequencies")

    steps: PositiveInt | None = Field(None, description="train for exactly this many steps")
    epochs: PositiveInt | None = Field(None, description="train for this many epochs")
    epoch_steps: PositiveInt | Literal["slices"] = Field(100, description="steps per epoch; 'slices' for one pass")
    patience: PositiveInt | None = Field(None, description="stop after this many validations without a gain")
    batch_size: PositiveInt | None = Field(None, description="patches per batch; 8 on a CPU, 16 on a GPU")
    accumulation: PositiveInt = Field(1, description="batches whose gradients are summed for one step")
    streams: PositiveInt | None = Field(None, description="batches computed at once on a CPU; by its cores")
    checkpointing: bool = Field(False, description="recompute activations to save memory")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field("auto", description="of the forward pass")

    optimizer: Literal["adamw", "sgd", "muon"] = Field("adamw", description="SGD has momentum 0.9")
    learning_rate: PositiveFloat = Field(1e-3, description="the peak learning rate")
    weight_decay: NonNegativeFloat = Field(1e-2, description="weight decay")
    beta2: float = Field(0.99, ge=0, lt=1, description="AdamW's second beta")
    schedule: Literal["poly", "cosine", "acsnet"] = Field("poly", description="how the learning rate falls")
    warmup: float = Field(0.03, ge=0, lt=1, description="the share of the run over which the rate rises")
    lowest_rate: NonNegativeFloat = Field(0.0, description="the learning rate at the start and the end")
    averaging: bool = Field(True, description="keep a moving average of the weights")

    dice_weight: NonNegativeFloat = Field(1.0, description="of the Dice loss, beside cross-entropy's 1")
    boundary_weight: NonNegativeFloat = Field(0.0, description="of the boundary-distance loss")
    side_weight: NonNegativeFloat = Field(0.0, description="of each side output's loss")

    foreground: float = Field(0.75, ge=0, le=1, description="the share of patches placed on a structure")
    rotation: float = Field(10.0, ge=0, le=180, description="the largest rotation, in degrees")
    scale: tuple[PositiveFloat, PositiveFloat] = Field((0.9, 1.1), description="the range of random zoom")
    brightness: NonNegativeFloat = Field(0.1, description="the largest change of brightness and contrast")
    variation: NonNegativeFloat = Field(1.0, description="how much gamma, noise, blur and organs' contrast change")
    elastic: NonNegativeFloat = Field(1.5, description="how many pixels a patch is bent by")

    @field_validator("unlabelled", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @field_validator("structures", "channels", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        return as_list(str(value)) if isinstance(value, str | Path) else value
