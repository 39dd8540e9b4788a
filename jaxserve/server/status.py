"""The periodic line in the log."""

import asyncio
import logging
import time

from jaxserve.engine.request import Stats
from jaxserve.server.service import Service

logger = logging.getLogger(__name__)


async def log_status(service: Service) -> None:
    """Rates are since the last line. An idle server says nothing."""
    if service.config.disable_log_stats:
        return
    metrics = service.metrics
    then, before, prompted, generated = time.monotonic(), Stats(), 0, 0
    while True:
        await asyncio.sleep(service.config.log_stats_interval)
        now, stats = time.monotonic(), service.engine.stats
        if (
            stats.running
            or stats.waiting
            or (prompted, generated) != (metrics.prompt_tokens, metrics.generation_tokens)
        ):
            rates = (
                (metrics.prompt_tokens - prompted) / (now - then),
                (metrics.generation_tokens - generated) / (now - then),
            )
            logger.info("%s", status_line(*rates, stats, before))
        then, before, prompted, generated = now, stats, metrics.prompt_tokens, metrics.generation_tokens


def status_line(prompt_rate: float, generation_rate: float, stats: Stats, before: Stats) -> str:
    parts = [
        f"prompt {prompt_rate:.1f} tokens/s",
        f"generation {generation_rate:.1f} tokens/s",
        f"running {stats.running}",
        f"waiting {stats.waiting}",
        f"KV cache {stats.cache_usage:.1%}",
    ]
    if queries := stats.prefix_queries - before.prefix_queries:
        parts.append(f"prefix hits {(stats.prefix_hits - before.prefix_hits) / queries:.1%}")
    if drafted := stats.draft_tokens - before.draft_tokens:
        accepted = sum(stats.accepted_by_position) - sum(before.accepted_by_position)
        parts.append(f"drafts accepted {accepted / drafted:.1%}")
    return "Status: " + ", ".join(parts)
