from collections.abc import Callable, Mapping, Sequence
from typing import overload

class UnsupportedError(ValueError, RuntimeError): ...

class Tensor:
    @overload
    def __init__(self, address: int, dtype: str, shape: Sequence[int], device: str, /) -> None: ...
    @overload
    def __init__(
        self, address: int, dtype: str, shape: Sequence[int], strides: Sequence[int], device: str, /
    ) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def element_bytes(self) -> int: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def strides(self) -> list[int]: ...

def host_view(array: object, /) -> Tensor: ...

class Buffer:
    @property
    def tensor(self) -> Tensor: ...

class Context:
    def __init__(self, device: str, batch_invariant: bool = False, /) -> None: ...
    def set_stream(self, stream: int, /) -> None: ...
    def use_workspace(self, address: int, size: int, /) -> None: ...
    def allocate_bytes(self, size: int, /) -> Buffer: ...
    def copy(self, to: Tensor, source: Tensor, /) -> None: ...

class Communicator:
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...

_Move = Callable[[Tensor, Tensor], None]

def thread_communicators(ranks: int, seconds: float, /) -> list[Communicator]: ...
def mpi_communicator(group: int, seconds: float, /) -> Communicator: ...
def host_callbacks(rank: int, size: int, gather: _Move, exchange: _Move, /) -> Communicator: ...
def device_callbacks(
    rank: int, size: int, add: Callable[[Tensor], None], gather: _Move, exchange: _Move, /
) -> Communicator: ...

class Ranks:
    def __init__(
        self,
        tensor: Communicator | None,
        prefill: Communicator | None,
        decode: Communicator | None,
        interleave: int,
        /,
    ) -> None: ...
    def abort(self, reason: str, /) -> None: ...
    def agree(self, context: Context, failure: str, /) -> None: ...

class Pieces:
    def __init__(
        self,
        context: Context,
        layer: Layer,
        lengths: Sequence[int],
        cuts: Mapping[int, Sequence[int]],
        /,
    ) -> None: ...
    @property
    def rows(self) -> bytes: ...
    def workspace_bytes(self, context: Context, layer: Layer, max_context: int, /) -> int: ...

class Layer:
    @staticmethod
    def load(
        context: Context,
        folder: bytes,
        index: int,
        dtype: str,
        ranks: Ranks,
        partial_output: bool,
        /,
    ) -> Layer: ...
    @property
    def kind(self) -> str: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def paged(self) -> bool: ...
    @property
    def top_k(self) -> int: ...
    @property
    def owns_indexer(self) -> bool: ...
    @property
    def conv_width(self) -> int: ...

class Selection:
    def __init__(self, indices: Tensor | None, reuse: bool, force_sparse: bool, /) -> None: ...

class Plan:
    @property
    def table(self) -> Tensor: ...

class Pool:
    def __init__(
        self,
        context: Context,
        layer: Layer,
        sequences: int,
        tokens: int,
        page_size: int | None,
        kv_dtype: str | None,
        k_scale: float,
        v_scale: float,
        q_scale: float | None,
        quantise_index: bool,
        pages: int | None,
        draft_tokens: int,
        deferred: bool,
        /,
    ) -> None: ...
    @property
    def lengths(self) -> list[int]: ...
    @property
    def names(self) -> list[str]: ...
    @property
    def bytes(self) -> int: ...
    def workspace_bytes(self, context: Context, tokens: int, /) -> int: ...
    def memory(self, name: str, /) -> Tensor: ...
    @property
    def free_pages(self) -> int: ...
    def add(self, context: Context, /) -> int: ...
    def fork(self, context: Context, parent: int, /) -> int: ...
    def release(self, context: Context, sequence: int, /) -> None: ...
    def rollback(self, context: Context, sequence: int, length: int, /) -> None: ...
    def reset(self, context: Context, sequence: int, /) -> None: ...
    def read(self, context: Context, name: str, sequence: int, /) -> Buffer: ...
    def forward(
        self,
        context: Context,
        lengths: Sequence[int],
        x: Tensor,
        y: Tensor,
        selection: Selection,
        saves: Sequence[tuple[int, int, int]],
        /,
    ) -> None: ...
    def forward_pieces(
        self, context: Context, pieces: Pieces, x: Tensor, y: Tensor, selection: Selection, /
    ) -> None: ...
    def verify(
        self,
        context: Context,
        lengths: Sequence[int],
        parents: Sequence[int],
        x: Tensor,
        y: Tensor,
        selection: Selection,
        /,
    ) -> None: ...
    def keep(self, context: Context, kept: Sequence[int], /) -> None: ...
    def plan(
        self, lengths: Sequence[int], for_graph: bool, saves: Sequence[tuple[int, int, int]], /
    ) -> Plan: ...
    def plan_pieces(self, pieces: Pieces, /) -> Plan: ...
    def plan_drafts(self, lengths: Sequence[int], parents: Sequence[int], /) -> Plan: ...
    def commit(self, plan: Plan, /) -> None: ...
    def run(
        self,
        context: Context,
        plan: Plan,
        table: int,
        x: Tensor,
        y: Tensor,
        selection: Selection,
        commit: bool,
        /,
    ) -> None: ...

class Checkpoint:
    @staticmethod
    def open(folder: bytes, /) -> Checkpoint: ...
    @staticmethod
    def from_memory(config: str, tensors: Mapping[str, Tensor], /) -> Checkpoint: ...
    def tensor_prefixes(self, index: int, /) -> list[str]: ...
    def files_with(self, prefixes: Sequence[str], /) -> list[bytes]: ...
    @property
    def hidden_size(self) -> int: ...

class StaticModel:
    vocab_size: int
    layers: list[tuple[int, int, int | None]]
    @staticmethod
    def describe(checkpoint: Checkpoint, /) -> StaticModel: ...

class StaticLayer:
    @staticmethod
    def load(
        context: Context,
        checkpoint: Checkpoint,
        index: int,
        dtype: str,
        interleaved_weights: bool,
        interleaved: bool,
        norm_after_rope: bool,
        masked_softmax: bool,
        /,
    ) -> StaticLayer: ...
    @property
    def device(self) -> str: ...
    def step(
        self, context: Context, x: Tensor, io: Sequence[Tensor | None], y: Tensor, /
    ) -> None: ...

class NgramPool:
    def __init__(self, vocab_size: int, ngram: int, branches: int, /) -> None: ...
    def add(self, text: Sequence[int], /) -> None: ...
    def continuations(self, token: int, /) -> list[int]: ...

_OnStep = Callable[[int], None]
_OnToken = Callable[[int], bool]
_Generation = tuple[list[int], int, int]

class StaticManager:
    def __init__(
        self,
        model: StaticModel,
        step_lengths: Sequence[int],
        cache_lengths: Sequence[int],
        batch: int,
        ring: bool,
        evict: bool,
        split_heads: bool,
        transposed_keys: bool,
        last_logits_only: bool,
        interleaved: bool,
        dtype: str,
        cache_dtype: str,
        mask_dtype: str,
        mask_visible: float,
        mask_hidden: float,
        /,
    ) -> None: ...
    @property
    def position(self) -> int: ...
    @property
    def room(self) -> int: ...
    def reset(self) -> None: ...
    def inputs(self, length: int, /) -> list[tuple[str, Tensor]]: ...
    def outputs(self, length: int, /) -> list[tuple[str, Tensor]]: ...
    def layer(self, length: int, number: int, /) -> list[Tensor]: ...
    def prepare(self, rows: int, /) -> int: ...
    def prepare_links(self, offsets: Sequence[int], sees: Sequence[int], /) -> int: ...
    def commit(self, first_row: int, rows: int, /) -> None: ...
    def prefill(
        self, model: _OnStep, tokens: Sequence[int], on_logits: Callable[[Tensor], None], /
    ) -> None: ...
    def decode(
        self,
        model: _OnStep,
        token: int,
        max_tokens: int,
        stop_tokens: Sequence[int],
        on_token: _OnToken,
        /,
    ) -> _Generation: ...
    def sample(
        self,
        model: _OnStep,
        token: int,
        max_tokens: int,
        stop_tokens: Sequence[int],
        on_token: _OnToken,
        sampler: Callable[[Tensor], int],
        /,
    ) -> _Generation: ...
    def decode_lookahead(
        self,
        model: _OnStep,
        token: int,
        max_tokens: int,
        stop_tokens: Sequence[int],
        on_token: _OnToken,
        pool: NgramPool,
        window: int,
        /,
    ) -> _Generation: ...

# By name: each takes the fields of the batch, and its own arguments.
operations: dict[str, Callable[[dict[str, object], dict[str, object]], None]]

def ring_shape(arguments: dict[str, object], /) -> tuple[int, int, int, int]: ...
def exchange_mode(batch_invariant: bool, validate: bool, /) -> tuple[bool, bool]: ...
def version() -> str: ...
def usable_devices() -> list[str]: ...
def best_device() -> str: ...
