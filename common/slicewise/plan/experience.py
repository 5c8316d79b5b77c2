"""What a model has seen in training: the yardstick for the confidence of its masks. It holds averages only."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from slicewise.plan.records import Record

# Of models trained for ten minutes on head and neck CT and on abdominal CT. Validation replaces both.
USUAL_EXPONENT, USUAL_DICE = 2.5, 0.75


class Usual(Record):
    """One structure in the training labels. Lengths are in mm and in (z, y, x) order."""

    # The mean and the standard deviation of the logarithm of its size.
    log_size: tuple[float, PositiveFloat]
    # Where its centre lies among the other structures, and the standard deviation of that.
    centre: tuple[float, float, float]
    scatter: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat]
    height: NonNegativeFloat
    # The share of it that lies in its largest piece.
    unity: float = Field(gt=0, le=1)
    # True of a lesion, which a healthy scan lacks and which has no usual size or place.
    is_incidental: bool
    # Its Dice on the validation cases, and the power of its agreement that best predicts that.
    dice: float = Field(default=USUAL_DICE, ge=0, le=1)
    exponent: PositiveFloat = USUAL_EXPONENT


class Experience(Record):
    """The structures by label value, and how the training slices look."""

    structures: dict[int, Usual]
    # Each is the mean of a cluster of slices: 8 x 8 brightnesses, as bytes in hexadecimal.
    looks: list[Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")]] = Field(min_length=1)
    # A scan looks familiar if, along some `stretch` of its looks, the median distance is within `look_limit`.
    look_limit: PositiveFloat
    stretch: PositiveInt
