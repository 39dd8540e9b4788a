"""Ways to guess a request's next tokens. A new kind of draft model needs only a file in `models/drafts/`."""

from jaxserve.config import EngineConfig
from jaxserve.runner.drafters.mtp import ModelDrafter
from jaxserve.runner.drafters.ngram import NgramDrafter
from jaxserve.runner.drafters.verify import Drafter


def choose_drafter(config: EngineConfig) -> Drafter | None:
    if (how := config.speculation) is None:
        return None
    return NgramDrafter(how) if how.method == "ngram" else ModelDrafter(how)
