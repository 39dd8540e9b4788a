"""Says in the log what is about to be served."""

import itertools
import logging

from jaxserve.engine.request import ONLY_TEXT
from jaxserve.lora.slots import slot_bytes
from jaxserve.startup.cache_dtype import describe_cache_dtype
from jaxserve.startup.memory import DISPLACED, tokens_displaced
from jaxserve.startup.sized import SizedModel
from jaxserve.weights.naming import packings_of
from pallas_kernels.backend import OPERATIONS
from pallas_kernels.runtime import native

logger = logging.getLogger(__name__)


def announce(sized: SizedModel) -> None:
    model, device, capacity = sized.model, sized.device, sized.capacity
    calls, backend = [] if sized.is_plain_cpu else sized.calls, device.backend  # Tracing would slow that start.
    kernels = " ".join(
        f"{operation}={'+'.join(sorted({call.kernel(backend) for call in group}))}"
        for operation, group in itertools.groupby(calls, lambda call: call.operation)
    ) or " ".join(f"{operation}=xla" for operation in OPERATIONS)
    logger.info("device=%s dtype=%s %s%s", device.name, model.dtype, kernels, " (interpreted)" * backend.interpreted)
    if backend.name == "native":
        logger.info("The native kernels use %s on %d threads.", native.instructions().name, native.threads())
    for call in calls:
        if (backend.implementation(call.operation), call.kernel(backend)) == ("native", "xla"):
            logger.info("XLA serves %s (%s): %s.", call.operation, call, call.why_not_native(backend))
        if (backend.implementation(call.operation), call.kernel(backend)) == ("mosaic", "triton"):
            reason = call.why_not_mosaic(backend)
            logger.info("Triton serves %s (%s) in Mosaic's place: %s.", call.operation, call, reason)
    if layouts := sorted({str(packing.layout) for packing in packings_of(model)}):
        logger.info("Quantised weights stay packed, as %s.", ", ".join(layouts))
    if model.split.devices > 1:
        rehearsal = "" if device.is_gpu else " They are CPU devices, which rehearse the split and add no speed."
        logger.info("The model is split across %d devices.%s", model.split.devices, rehearsal)
    logger.info(
        "The KV cache holds %d tokens. max_model_len=%d max_num_seqs=%d max_num_batched_tokens=%d",
        capacity.pools[0].num_pages * capacity.page_size,
        capacity.max_model_len,
        capacity.max_num_seqs,
        capacity.max_num_batched_tokens,
    )
    if displaced := tokens_displaced(capacity):
        logger.info("%s %d of those.", DISPLACED, displaced)
    if about_the_cache := describe_cache_dtype(model):
        logger.info(about_the_cache)
    if capacity.adapter_slots:
        sizes = capacity.adapter_slots, sized.config.max_lora_rank, slot_bytes(model) / 2**30
        logger.info("There are %d adapter slots of rank %d, which take %.2f GiB on each device.", *sizes)
    if capacity.images:
        logger.info("Images are served, each of up to %d tokens.", capacity.images.largest)
    elif model.why_no_images != ONLY_TEXT:
        logger.warning("Only text is served. %s", model.why_no_images)
    if capacity.largest_step > capacity.max_num_batched_tokens:
        logger.info("An image is computed whole, so a step with one may have %d tokens.", capacity.largest_step)
    if capacity.caches_prefixes and capacity.snapshots == 0:
        logger.warning("No memory is left for recurrent snapshots, so no prefix is cached. Lower --max-model-len.")
    elif capacity.snapshots:
        logger.info("The prefix cache keeps up to %d snapshots of recurrent state.", capacity.snapshots)
