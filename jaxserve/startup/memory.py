"""Divides a device's memory between weights, workspace and caches. Arithmetic only: nothing is allocated."""

import bisect
import dataclasses
import math

import numpy as np

from jaxserve.config import EngineConfig
from jaxserve.engine.pages import pages_at_peak, pages_while_decoding
from jaxserve.engine.plan import Capacity, ImageLayout, PoolLayout
from jaxserve.errors import StartupError
from jaxserve.layers.cache import PagedCache, StateCache
from jaxserve.layers.linear import Embedding, Linear
from jaxserve.layers.moe import Experts
from jaxserve.lora.slots import slot_bytes
from jaxserve.models.base import CausalLM
from jaxserve.runner.device import Device
from jaxserve.runner.drafters import choose_drafter
from jaxserve.runner.shapes import gpu_rungs, row_capacity
from jaxserve.runner.sharing import Sharing
from jaxserve.runner.tower_pass import most_patches
from jaxserve.startup.costs import chosen_share, step_costs
from jaxserve.weights.loading import weight_bytes
from jaxserve.weights.walking import nodes_in
from jaxserve.weights.weight import layout_of, part_bytes
from pallas_kernels.backend import Backend
from pallas_kernels.matmul import unpacked

_CPU_CACHE_BYTES = 1 << 29  # The host has other uses for its memory.
_GPU_HEADROOM_BYTES = 1 << 30  # for cuBLAS, autotuning, split attention and the allocator's fragments
_ROOMY_BYTES = 12 << 30  # With less beside the weights, the workspace of large steps would leave little for the cache.
_LOGIT_SETS = 6  # between sampling stages
_SHORT_REQUEST = 128  # tokens. More slots than the memory has requests of this length would only cost workspace.
_AUTOMATIC = "auto", -1  # of --max-model-len
_BURST = 4
_QUICK_STEP_SECONDS = 2.5e-3  # Launching takes about a millisecond. Longer bursts would keep a new request waiting.
DISPLACED = "A request's sliding window or recurrent state takes the room of up to"
WITHOUT_TOWER = "If you send no images, --language-model-only frees the vision tower's weights and workspace."


class DoesNotFitError(StartupError):
    """The options are valid, but need more memory."""


def fit_model(config: EngineConfig, model: CausalLM, device: Device) -> tuple[CausalLM, Capacity]:
    """Leaves out a tower that does not fit, unless an option asks for images."""
    wants_images = "image" in config.limit_mm_per_prompt or config.mm_processor_kwargs
    try:
        capacity = plan_capacity(config, model, device)
        if model.tower is None or wants_images or not _lacks_states(model, capacity, device):
            return model, capacity
    except DoesNotFitError as error:
        if model.tower is None:
            raise
        if wants_images:
            raise DoesNotFitError(f"{error} {WITHOUT_TOWER}") from None
    model = model.without_tower()
    model.why_no_images = (
        "The vision tower does not fit in memory. To make room, lower --max-model-len, or the size of images with "
        "--mm-processor-kwargs."
    )
    return model, plan_capacity(config, model, device)


def _lacks_states(model: CausalLM, capacity: Capacity, device: Device) -> bool:
    """Whether the blocks hold fewer recurrent states than a third of the memory beside the weights would."""
    if not (capacity.pages_per_block and (state := state_bytes_per_slot(model))):
        return False
    return capacity.blocks < min(capacity.max_num_seqs, (device.memory - weight_bytes(model)) // 3 // state)


def plan_capacity(config: EngineConfig, model: CausalLM, device: Device) -> Capacity:
    """Raises, naming the flags to change, unless one request of the full length fits."""
    if config.block_size < 16 or config.block_size & (config.block_size - 1):
        raise StartupError(f"--block-size must be a power of two from 16, not {config.block_size}.")
    weights, sharing = weight_bytes(model), _choose_sharing(config, model, device)
    limits = _step_limits(config, model, device, sharing, device.memory - weights)
    length, automatic = limits.max_model_len, config.max_model_len in _AUTOMATIC
    in_block = sharing.state_bytes if sharing else 0
    slot_state = state_bytes_per_slot(model, limits.drafts) - in_block
    workspace = workspace_bytes(model, limits, device) + limits.max_num_seqs * slot_state
    room = device.memory - weights - workspace
    remedy = "raise --gpu-memory-utilization" if device.is_gpu else "free some memory"
    if config.enable_lora:
        slots = f"Adapter slots take {gib(slot_bytes(model))}"
        remedy += f". {slots}, which --max-loras, --max-lora-rank and --lora-target-modules can lower"
    if room <= 0:
        raise DoesNotFitError(
            f"The model does not fit in memory: its {model.dtype} weights take {gib(weights)}, and its workspace and "
            f"per-request state {gib(workspace)}, but {device.name} has {gib(device.memory)} to give. Use a smaller "
            f"model or --dtype, raise --tensor-parallel-size, lower --max-num-seqs or --max-num-batched-tokens, "
            f"or {remedy}."
        )

    whole_state = state_bytes_per_slot(model)
    snapshots = _wanted_snapshots(limits, device, room // whole_state, whole_state) if whole_state else 0
    sizer = _BlockSizer(model, limits, sharing, snapshots) if sharing else _PoolSizer(model, limits)
    snapshot_bytes = whole_state - in_block
    if config.num_gpu_blocks_override and config.kv_cache_memory_bytes:
        raise StartupError("--num-gpu-blocks-override and --kv-cache-memory-bytes both size the cache. Give one.")
    if config.num_gpu_blocks_override:
        longest, remedy = config.num_gpu_blocks_override * limits.page_size, "raise --num-gpu-blocks-override"
    elif config.kv_cache_memory_bytes:
        longest, remedy = sizer.longest_request(config.kv_cache_memory_bytes), "raise --kv-cache-memory-bytes"
    else:
        longest = sizer.longest_request(room - snapshots * snapshot_bytes * automatic)
    if longest < length:
        if not automatic or longest < 2:
            shorter = f"Set --max-model-len to {longest} or less (or to auto), or " if longest > 1 else "To start, "
            raise DoesNotFitError(
                f"The KV cache cannot hold a request of {length} tokens: it has room for {longest}. {shorter}{remedy}."
            )
        sizer.limits = dataclasses.replace(sizer.limits, max_model_len=longest)

    if config.num_gpu_blocks_override:
        pools = sizer.pools(config.num_gpu_blocks_override)
    else:
        default = room - snapshots * snapshot_bytes
        default = default if device.is_gpu else 0 if device.backend.interpreted else min(default, _CPU_CACHE_BYTES)
        pools = sizer.largest_pools(config.kv_cache_memory_bytes or default)
    if sizer.bytes(pools) > room:
        raise DoesNotFitError(
            f"A KV cache of {gib(sizer.bytes(pools))} does not fit in the {gib(room)} of memory that the model "
            "leaves. Lower --kv-cache-memory-bytes or --num-gpu-blocks-override."
        )
    if not snapshot_bytes:
        return dataclasses.replace(sizer.limits, pools=pools)
    left = (room - sizer.bytes(pools)) // snapshot_bytes  # The pools that were asked for come first.
    return dataclasses.replace(sizer.limits, pools=pools, snapshots=min(snapshots, left))


def _step_limits(
    config: EngineConfig, model: CausalLM, device: Device, sharing: Sharing | None, spare: int
) -> Capacity:
    """All but the pools and the snapshots. `spare` is the memory beside the weights."""
    length = model.max_positions if config.max_model_len in (None, *_AUTOMATIC) else int(config.max_model_len)
    if length > model.max_positions:
        raise StartupError(
            f"--max-model-len {length} is more than the {model.max_positions} positions that this model was made for."
        )
    drafter = choose_drafter(config)
    drafts, lookahead = (drafter.drafts, drafter.lookahead) if drafter else (0, 0)
    seqs = config.max_num_seqs or (256 if device.is_gpu else 32)
    tokens = min(config.max_num_batched_tokens or (_usual_step(model, spare) if device.is_gpu else 512), seqs * length)
    if not config.max_num_seqs:
        seqs = max(1, min(seqs, _useful_slots(model, spare, drafts, sharing, seqs)))
    has_room = 2 * _BURST * (drafts + 1) <= tokens  # The pools have room for one chunk, and two bursts may be queued.
    is_quick = device.bandwidth and bytes_per_token(model) / device.bandwidth < _QUICK_STEP_SECONDS
    costs = images = None
    if config.speculation and config.speculation.adaptive:
        costs = step_costs(model, device, state_bytes_per_slot(model), page_bytes(model, 1))
    if tower := model.tower:
        largest = min(tower.format.most_tokens, length)
        images = ImageLayout(largest, largest + tokens, tower.two_way, tower.grid_positions)
    return Capacity(
        max_model_len=length,
        max_num_seqs=min(seqs, tokens),
        max_num_batched_tokens=tokens,
        page_size=config.block_size,
        pools=(),
        caches_prefixes=config.enable_prefix_caching,
        drafts=drafts,
        lookahead=lookahead,
        images=images,
        burst=_BURST if has_room and is_quick else 1,
        adapter_slots=config.max_loras * config.enable_lora,
        rungs=gpu_rungs(tokens) if device.is_gpu else (),
        step_costs=costs,
    )


def _choose_sharing(config: EngineConfig, model: CausalLM, device: Device) -> Sharing | None:
    """The flags that size the cache count pages, so the kinds that they leave out keep memory of their own."""
    is_fixed = config.num_gpu_blocks_override or (config.kv_cache_memory_bytes and state_bytes_per_slot(model))
    return Sharing.of(model, config.block_size) if device.is_gpu and not is_fixed else None


def _usual_step(model: CausalLM, spare: int) -> int:
    """On a GPU. A sliding layer holds all of a step's tokens, however narrow its window."""
    sliding = sum(size for window, size in page_bytes(model, 8192).items() if window)
    return 8192 if spare - sliding >= _ROOMY_BYTES else 2048


def _useful_slots(model: CausalLM, spare: int, drafts: int, sharing: Sharing | None, most: int) -> int:
    """A slot is paid for whether or not it is used, so slots leave most of the memory for pages."""
    state = state_bytes_per_slot(model, drafts)
    apart = spare // 3 // state if state else most
    if not sharing:
        return apart
    fixed = state - sharing.state_bytes + 4 * (_LOGIT_SETS * (drafts + 1) + 2) * model.vocab_size
    short = state + sum(page_bytes(model, _SHORT_REQUEST).values())
    return max(apart if state else 0, min(spare // 3 // fixed, spare // short))


def _wanted_snapshots(limits: Capacity, device: Device, room: int, size: int) -> int:
    """Two for each slot, within an eighth of the memory that the model leaves. `room` counts snapshots."""
    if not limits.caches_prefixes:
        return 0
    most = room if device.is_gpu else 4 if device.backend.interpreted else _CPU_CACHE_BYTES // size
    return min(max(2 * limits.max_num_seqs, 16), room // 8, most)


def workspace_bytes(model: CausalLM, limits: Capacity, device: Device) -> int:
    """Everything but weights and pools, at the largest step, counting each value as four bytes."""
    activations = limits.largest_step * (model.activation_width + 6 * model.hidden_size)
    activations *= 2 if limits.adapter_slots else 1  # An adapter's term lies beside each product.
    logits = _LOGIT_SETS * row_capacity(limits.max_num_seqs) * (limits.drafts + 1) * model.vocab_size
    tables = limits.max_num_seqs * (2 * model.vocab_size + 2 * limits.max_model_len // limits.page_size)
    history = 3 * limits.max_num_seqs * limits.max_model_len if limits.drafts and not model.draft_model else 0
    passing = 4 * (activations + logits) + _unpacked_bytes(model, limits.largest_step, device.backend)
    if device.is_gpu:  # A program may be compiled between steps, and the autotuner then copies the head.
        passing = max(passing, part_bytes(model.head, model.split)) + _GPU_HEADROOM_BYTES
    return passing + 4 * (tables + history) + image_bytes(model, limits)


def _unpacked_bytes(model: CausalLM, tokens: int, backend: Backend) -> int:
    """The most that a prefill of so many tokens holds of unpacked weights, which is one layer's."""
    if tokens < unpacked.LEAST_TOKENS:
        return 0
    sizes = (
        model.split.width(layer.inputs) * sum(model.split.width(dim) for _, dim in layer.parts) * layer.dtype.itemsize
        for layer in nodes_in(model, Linear)
        if any(unpacked.takes(layout_of(matrix.values, model.split), backend) for matrix in layer.matrices)
    )
    return max(sizes, default=0)


def image_bytes(model: CausalLM, limits: Capacity) -> int:
    """The part of the workspace that is for images: their embeddings, and the tower at work on the largest."""
    if model.tower is None or limits.images is None:
        return 0
    at_work = most_patches(model, limits.max_model_len) * model.tower.activation_width
    return 4 * (limits.images.rows * model.hidden_size + at_work)


def pool_bytes(model: CausalLM, capacity: Capacity) -> dict[str, int]:
    """Blocks count as full attention's pages, whatever they hold."""
    sharing = Sharing.of(model, capacity.page_size) if capacity.pages_per_block else None
    in_block = sharing.state_bytes if sharing else 0
    sizes, per_page = {"full_attention": 0, "sliding_attention": 0}, page_bytes(model, capacity.page_size)
    for pool in capacity.pools[: 1 if sharing else None]:
        sizes["sliding_attention" if pool.window else "full_attention"] += pool.num_pages * per_page[pool.window]
    sizes["recurrent_state"] = capacity.max_num_seqs * (state_bytes_per_slot(model, capacity.drafts) - in_block)
    sizes["snapshots"] = (capacity.snapshots or 0) * (state_bytes_per_slot(model) - in_block)
    return {name: size for name, size in sizes.items() if size}


def tokens_displaced(capacity: Capacity) -> int:
    """From full attention's pages, by a decoding request's window or recurrent state. 0 unless those take blocks."""
    window = capacity.pools[-1].window
    blocks = pages_while_decoding(capacity, window) if window else 1
    return blocks * capacity.pages_per_block * capacity.page_size


def cache_windows(model: CausalLM) -> tuple[int | None, ...]:
    """The model's kinds of cache, in the order of their pools: full attention first."""
    return tuple(sorted({cache.window for cache in _paged(model)} or [None], key=lambda window: window or 0))


def state_bytes_per_slot(model: CausalLM, drafts: int = 0) -> int:
    caches = [cache for cache in model.caches if isinstance(cache, StateCache)]
    entries = [dims for cache in caches for dims in cache.entries]
    entries += [(drafts, *dims) for cache in caches for dims in cache.held if drafts]
    return 4 * sum(math.prod(model.split.shape(dims)) for dims in entries)


def bytes_per_token(model: CausalLM) -> float:
    """What a device must move to decode one token with a short context: the weights that it uses, and its state."""
    tables = [table for table in nodes_in(model, Embedding) if table is not model.head]
    unchosen = part_bytes(nodes_in(model, Experts), model.split) * (1 - chosen_share(model))
    return weight_bytes(model) - part_bytes(tables, model.split) - unchosen + 2 * state_bytes_per_slot(model)


def page_bytes(model: CausalLM, page_size: int) -> dict[int | None, int]:
    """One page in every layer of a kind, by window."""
    sizes = dict.fromkeys(cache_windows(model), 0)
    for cache in _paged(model):
        sizes[cache.window] += math.prod(model.split.shape(cache.dims(1, page_size))) * np.dtype(cache.dtype).itemsize
    return sizes


def _paged(model: CausalLM) -> list[PagedCache]:
    return [cache for cache in model.caches if isinstance(cache, PagedCache)]


class _PoolSizer:
    """For kinds that each have memory of their own."""

    def __init__(self, model: CausalLM, limits: Capacity) -> None:
        self.limits = limits
        self._page_bytes = page_bytes(model, limits.page_size)

    def bytes(self, pools: tuple[PoolLayout, ...]) -> int:
        return sum(pool.num_pages * self._page_bytes[pool.window] for pool in pools)

    def pools(self, pages: int, sliding_share: float = 1) -> tuple[PoolLayout, ...]:
        """`pages` of each kind, but enough for one full request and no more than all slots could fill."""
        peaks = {window: self._peak(self.limits.max_model_len, window) for window in self._page_bytes}
        return tuple(
            PoolLayout(
                min(max(int(pages * sliding_share) if window else pages, peak), self._most(window, peak)), window
            )
            for window, peak in peaks.items()
        )

    def largest_pools(self, budget: int) -> tuple[PoolLayout, ...]:
        """Divides the budget for requests of a few windows' length, which is fair to both short and long ones."""
        window = max(window or 0 for window in self._page_bytes)
        share = min(1, max(1 / 4, window / self.limits.max_model_len))
        candidates = range(4 * self.limits.max_num_seqs * self._peak(self.limits.max_model_len, None) + 1)
        too_many = bisect.bisect_right(candidates, budget, key=lambda pages: self.bytes(self.pools(pages, share)))
        return self.pools(too_many - 1, share)

    def longest_request(self, budget: int) -> int:
        return bisect.bisect_right(range(self.limits.max_model_len + 1), budget, key=self._request_bytes) - 1

    def _request_bytes(self, length: int) -> int:
        return sum(self._peak(length, window) * size for window, size in self._page_bytes.items())

    def _peak(self, length: int, window: int | None) -> int:
        chunk = self.limits.largest_step + self.limits.drafts  # Drafts in flight may yet be taken back.
        return pages_at_peak(length, window, chunk, self.limits.page_size)

    def _most(self, window: int | None, peak: int) -> int:
        """Every request at its longest. Only one at a time can be in the middle of a whole step's chunk."""
        return peak + (self.limits.max_num_seqs - 1) * pages_while_decoding(self.limits, window)


class _BlockSizer(_PoolSizer):
    """For two kinds that draw on one pool of blocks."""

    def __init__(self, model: CausalLM, limits: Capacity, sharing: Sharing, snapshots: int) -> None:
        limits = dataclasses.replace(limits, pages_per_block=sharing.pages_per_block, stride=sharing.stride)
        super().__init__(model, limits)
        self._snapshots = snapshots
        self._window = cache_windows(model)[-1]  # None if the other kind is recurrent
        self._block_bytes = sharing.pages_per_block * self._page_bytes[None]

    def bytes(self, pools: tuple[PoolLayout, ...]) -> int:
        return pools[0].num_pages * self._page_bytes[None]

    def largest_pools(self, budget: int) -> tuple[PoolLayout, ...]:
        length, slots, window = self.limits.max_model_len, self.limits.max_num_seqs, self._window
        others = self._most(window, self._peak(length, window)) if window else slots + self._snapshots
        most = slots * self._full_blocks(length) + others
        blocks = min(max(budget, self._request_bytes(length)) // self._block_bytes, most)
        full = PoolLayout(blocks * self.limits.pages_per_block)
        return (full, PoolLayout(blocks, window)) if window else (full,)

    def _request_bytes(self, length: int) -> int:
        others = self._peak(length, self._window) if self._window else 1
        return (self._full_blocks(length) + others) * self._block_bytes

    def _full_blocks(self, length: int) -> int:
        return -(-self._peak(length, None) // self.limits.pages_per_block)


def gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
