from collections.abc import Sequence
from dataclasses import dataclass

_NAMES = ("split", "multi_head", "decomposed")


def one_of(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    return value


def is_interleaved(name: str, layout: str) -> bool:
    return one_of(name, layout, ("half_split", "interleaved")) == "interleaved"


@dataclass(frozen=True)
class Form:
    """The operators and layouts of a step. All forms compute the same function.

    Attributes:
        name: "split" has a projection, a cache and an attention for each head. "multi_head" has one
            fused attention operator. "decomposed" spells that out, at rank 4 or less.
        conv: the projections are 1x1 convolutions.
        transposed_keys: keys are stored [..., head_dim, slots].
        masked_softmax: hidden columns get their row's lowest score minus 20, and no huge constant.
        rope_layout: "half_split" or "interleaved".
    """

    name: str = "split"
    conv: bool = False
    transposed_keys: bool = False
    masked_softmax: bool = False
    rope_layout: str = "half_split"

    def __post_init__(self) -> None:
        one_of("the form's name", self.name, _NAMES)
        is_interleaved("rope_layout", self.rope_layout)
        if self.masked_softmax and self.name == "multi_head":
            raise ValueError("a fused operator has no masked softmax; use split or decomposed")


def as_form(form: Form | str) -> Form:
    return form if isinstance(form, Form) else Form(form)
