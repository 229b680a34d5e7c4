from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnkit import _core
from attnkit._arguments import INT32_MAX, float_name, integer
from attnkit.static._arrays import as_array, numpy_type, type_name
from attnkit.static._form import Form, as_form, one_of
from attnkit.static._source import checkpoint_of
from attnkit.static._step import Step

Model = Callable[[Step], object]
OnToken = Callable[[int], object]

_REASONS = ("max_tokens", "stop_token", "capacity", "callback")


def _count(name: str, value: object) -> int:
    return integer(name, value, 0, INT32_MAX)


def _is_false(answer: object) -> bool:
    """Also a NumPy or torch False, but neither None nor 0, which a mere printer may return."""
    return (answer.tolist() if hasattr(answer, "tolist") else answer) is False


def _integers(name: str, values: Any, most_axes: int = 1) -> NDArray[np.int64]:
    try:
        array = np.atleast_1d(np.asarray(values))
    except (TypeError, ValueError):
        array = np.array([None])
    if array.ndim > most_axes or (array.size and array.dtype.kind not in "iu"):
        shape = "a list" if most_axes == 1 else "a list or a [batch, tokens] array"
        raise ValueError(f"{name} must be {shape} of integers")
    return array.astype(np.int64)


@dataclass(frozen=True)
class Generation:
    """The new tokens, all but the last of which are in the cache."""

    tokens: list[int]
    reason: str  # "max_tokens", "stop_token", "capacity" or "callback"
    steps: int  # calls of the model


class NgramPool:
    """For lookahead: the latest `branches` continuations, of `ngram - 1` tokens, of each token."""

    def __init__(self, vocab_size: int, *, ngram: int, branches: int) -> None:
        self._size = _count("ngram", ngram) - 1
        self._native = _core.NgramPool(
            _count("vocab_size", vocab_size), self._size + 1, _count("branches", branches)
        )

    def add(self, tokens: ArrayLike) -> None:
        """Adds every n-gram of a text, such as the prompt."""
        self._native.add(_integers("tokens", tokens).tolist())

    def continuations(self, token: int) -> list[list[int]]:
        """Oldest first."""
        flat = self._native.continuations(_count("token", token))
        return [flat[at : at + self._size] for at in range(0, len(flat), self._size)]


class Manager:
    """Owns the caches, masks and position, and drives a model: any callable that takes a `Step`.

    A call that raises ValueError for its arguments or a full cache changes nothing.
    """

    def __init__(
        self,
        source: Any,
        *,
        step_lengths: int | Sequence[int],
        cache_lengths: int | Sequence[int],
        form: Form | str | None = None,
        style: str = "shift_pointer",
        batch: int = 1,
        layer: int | None = None,
        evict: bool = False,
        last_logits_only: bool = False,
        dtype: Any = "float32",
        cache_dtype: Any = None,
        mask_dtype: Any = None,
        mask_visible: float = 0.0,
        mask_hidden: float = -math.inf,
    ) -> None:
        """
        Args:
            source: a Hugging Face folder, a config or its dict, or a transformed model, whose
                layers are inspected.
            step_lengths: the rows of each step that the model can run.
            cache_lengths: slots, for all layers or for each. A windowed layer needs window - 1.
            form: that of a transformed model, or else "split".
            style: "shift_pointer" keeps the newest token last; "smart_mask" is a ring.
            layer: serves this layer alone. Steps then have "x" and "y" for "tokens" and "logits".
            evict: forgets the oldest tokens of a full cache, so results depend on the step length.
            dtype: of the logits and the RoPE rows, and by default of caches and masks.
        """
        checkpoint = checkpoint_of(source)
        model = _core.StaticModel.describe(checkpoint)
        if hasattr(source, "modules"):
            from attnkit.static.modules import _inspect

            model.layers, form = _inspect(source, form)
        if layer is not None:
            model.layers = [it for it in model.layers if it[0] == _count("layer", layer)]
            model.vocab_size = 0
            if not model.layers:
                raise ValueError(f"the model has no layer {layer}")
        self._form = as_form(form or "split")
        self._batch = _count("batch", batch)
        self._last_logits_only = bool(last_logits_only)
        dtype = float_name("dtype", dtype)
        lengths = _integers("step_lengths", step_lengths).tolist()
        ring = one_of("style", style, ("shift_pointer", "smart_mask")) == "smart_mask"
        mask_values = float(mask_visible), float(mask_hidden)
        self._native = _core.StaticManager(
            model,
            lengths,
            _integers("cache_lengths", cache_lengths).tolist(),
            self._batch,
            ring,
            bool(evict),
            self._form.name == "split",
            bool(self._form.transposed_keys),
            self._last_logits_only,
            self._form.rope_layout == "interleaved",
            dtype,
            dtype if cache_dtype is None else type_name("cache_dtype", cache_dtype),
            dtype if mask_dtype is None else type_name("mask_dtype", mask_dtype),
            *mask_values,
        )
        self._steps: dict[int, Step] = {}
        indices = [index for index, _, _ in model.layers]
        for length in sorted(set(lengths)):
            x, y = {}, {}
            if layer is not None:
                x["x"] = np.zeros((batch, length, checkpoint.hidden_size), numpy_type(dtype))
                y["y"] = np.zeros_like(x["x"])
            self._steps[length] = Step(self._native, length, indices, not ring, x, y, mask_values)

    @property
    def position(self) -> int:
        """The tokens committed so far."""
        return self._native.position

    @property
    def room(self) -> int:
        """How many more tokens decoding can emit."""
        return self._native.room

    @property
    def steps(self) -> list[Step]:
        """One for each step length, shortest first."""
        return list(self._steps.values())

    def reset(self) -> None:
        """Starts afresh."""
        self._native.reset()

    def prefill(self, model: Model, tokens: ArrayLike, *, all_logits: bool = False) -> NDArray[Any]:
        """Runs and commits a prompt, [count] or [batch, count], from the current position.

        Returns the last token's logits, or with `all_logits` those of every token. They have a
        batch axis if `tokens` has one.
        """
        prompt = _integers("tokens", tokens, most_axes=2)
        if (sequences := len(np.atleast_2d(prompt))) != self._batch:
            raise ValueError(f"tokens must be a batch of {self._batch}, got {sequences}")
        if all_logits and self._last_logits_only:
            raise ValueError("all_logits needs a manager without last_logits_only")
        chunks: list[NDArray[Any]] = []

        def keep(tensor: _core.Tensor) -> None:
            logits = as_array(tensor, self._native)
            chunks[:] = [*chunks, logits.copy()] if all_logits else [logits[:, -1].copy()]

        self._native.prefill(self._caller(model), prompt.ravel().tolist(), keep)
        logits = np.concatenate(chunks, axis=1)
        return logits if prompt.ndim == 2 else logits[0]

    def decode(
        self,
        model: Model,
        token: int,
        max_tokens: int,
        *,
        stop_tokens: Iterable[int] = (),
        on_token: OnToken | None = None,
        sampler: Callable[[NDArray[Any]], int] | None = None,
    ) -> Generation:
        """Continues from `token`, which is not in the cache yet. It needs a batch of 1.

        `on_token` gets each token as it comes, and ends decoding by returning False. `sampler`
        chooses from logits [vocab_size]; without it, the largest is taken.
        """
        common = self._decoding(model, token, max_tokens, stop_tokens, on_token)
        if sampler is None:
            return self._generation(self._native.decode(*common))

        def choose(logits: _core.Tensor) -> int:
            return _count("the sampler's token", sampler(as_array(logits, self._native)))

        return self._generation(self._native.sample(*common, choose))

    def decode_lookahead(
        self,
        model: Model,
        token: int,
        max_tokens: int,
        *,
        pool: NgramPool,
        window: int,
        stop_tokens: Iterable[int] = (),
        on_token: OnToken | None = None,
    ) -> Generation:
        """The tokens of greedy `decode`, in fewer steps where guesses hold.

        It needs a step of max(window * (ngram - 1), 1) + branches * (ngram - 1) rows.
        """
        if not isinstance(pool, NgramPool):
            raise ValueError(f"pool must be an NgramPool, got {type(pool).__name__}")
        common = self._decoding(model, token, max_tokens, stop_tokens, on_token)
        result = self._native.decode_lookahead(*common, pool._native, _count("window", window))
        return self._generation(result)

    def prepare(self, rows: int) -> Step:
        """For a loop of your own: sets the masks and RoPE rows of the shortest step that fits."""
        return self._steps[self._native.prepare(_count("rows", rows))]

    def prepare_linked(self, offsets: ArrayLike, sees: ArrayLike) -> Step:
        """The same, where row i stands at position + offsets[i] and sees row j if sees[i][j]."""
        places = _integers("offsets", offsets)
        links = np.asarray(sees, dtype=bool)
        if links.shape != (len(places),) * 2:
            raise ValueError(f"sees must be {[len(places)] * 2}, got {list(links.shape)}")
        flat = links.astype(int).ravel().tolist()
        return self._steps[self._native.prepare_links(places.tolist(), flat)]

    def commit(self, first_row: int, rows: int) -> None:
        """Appends prepared rows of that step's new keys and values to every cache."""
        self._native.commit(_count("first_row", first_row), _count("rows", rows))

    def _caller(self, model: Model) -> Callable[[int], None]:
        if not callable(model):
            raise ValueError(f"model must be callable, got {type(model).__name__}")

        def call(length: int) -> None:
            model(self._steps[length])

        return call

    def _decoding(
        self,
        model: Model,
        token: int,
        max_tokens: int,
        stop_tokens: Iterable[int],
        on_token: OnToken | None,
    ) -> tuple[Callable[[int], None], int, int, list[int], Callable[[int], bool]]:
        if not isinstance(stop_tokens, Iterable):
            raise ValueError(f"stop_tokens must be a list of integers, got {stop_tokens!r}")
        return (
            self._caller(model),
            _count("token", token),
            _count("max_tokens", max_tokens),
            [_count("a stop token", it) for it in stop_tokens],
            lambda new: on_token is None or not _is_false(on_token(new)),
        )

    @staticmethod
    def _generation(result: tuple[list[int], int, int]) -> Generation:
        tokens, reason, steps = result
        return Generation(tokens, _REASONS[reason], steps)
