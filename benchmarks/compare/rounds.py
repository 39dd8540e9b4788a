"""Contenders take turns on the same prompts, which are new in each round."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.compare import CompareError
from benchmarks.compare.contenders import Answer, Contender, Engine, Model
from benchmarks.compare.workloads import Workload
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.weights.hub import find_checkpoint

SETTLING_SECONDS = 0.2  # Thread pools spin for a moment after their work.
WARM_UP_TOKENS = 4


@dataclasses.dataclass
class Record:
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    rounds: dict[str, dict[str, list[dict[str, Any]]]] = dataclasses.field(default_factory=dict)  # workload, contender

    def add(self, workload: Workload, answers: Mapping[str, Answer]) -> None:
        """One round. The first contender's replies are what the others' are held to."""
        first = next(iter(answers.values()))
        for name, answer in answers.items():
            same = None if answer is first or workload.dummy_weights else _same_starts(first.texts, answer.texts)
            entry = {"tokens_per_second": _tokens_per_second(workload, answer), "same_starts": same} | answer.figures
            self.rounds.setdefault(workload.name, {}).setdefault(name, []).append(entry)


def take_turns(
    contenders: Sequence[Contender],
    workloads: Sequence[Workload],
    record: Record,
    *,
    rounds: int,
    seed: int,
    one_at_a_time: bool,
    logs: Path,
) -> None:
    """The workloads share a model. With `one_at_a_time`, a turn starts its engine and runs them all."""
    model = Model(find_checkpoint(workloads[0].model), workloads[0].dummy_weights)
    tokenizer, random = Tokenizer(model.checkpoint), np.random.default_rng(seed)
    vocabulary = [token for token in range(len(tokenizer.hf)) if token not in tokenizer.added]

    def draw(workload: Workload) -> list[list[int]]:
        return random.choice(vocabulary, (workload.streams * workload.turns, workload.prompt_tokens)).tolist()

    engines: dict[str, Engine] = {}
    with contextlib.ExitStack() as running:

        def start(contender: Contender) -> None:
            print(f"Starting {contender.name}", flush=True)
            engine = engines[contender.name] = running.enter_context(contender.start(model, log(contender)))
            record.versions[contender.name] = engine.version
            for workload in workloads:
                if _takes(contender, workload):
                    engine.generate(draw(workload)[: workload.streams], WARM_UP_TOKENS, workload.streams)

        def log(contender: Contender) -> Path:
            return logs / f"{contender.name}.log"

        for contender in () if one_at_a_time else contenders:
            with _blaming(contender, log(contender)):
                start(contender)
        for number in range(rounds):
            prompts = {workload: draw(workload) for workload in workloads}
            answers: dict[Workload, dict[str, Answer]] = {workload: {} for workload in workloads}
            order = np.roll(np.array(contenders), -number)  # so that none is always first
            for turn in [workloads] if one_at_a_time else [[workload] for workload in workloads]:
                for contender in order:
                    with _blaming(contender, log(contender)):
                        if one_at_a_time:
                            running.close()
                            start(contender)
                        for workload in (workload for workload in turn if _takes(contender, workload)):
                            time.sleep(SETTLING_SECONDS)
                            generate = engines[contender.name].generate
                            answer = generate(prompts[workload], workload.new_tokens, workload.streams)
                            _verify(workload, answer)
                            answers[workload][contender.name] = answer
                            figure = _tokens_per_second(workload, answer)
                            print(f"Round {number + 1}, {workload.name}, {contender.name}: {figure:.1f}", flush=True)
            for workload, given in answers.items():
                record.add(workload, {each.name: given[each.name] for each in contenders if each.name in given})


def _takes(contender: Contender, workload: Workload) -> bool:
    """transformers has no stream to time, so it is left out of the plot and of rates after the first token."""
    return contender.family != "transformers" or not (workload.only_for_plot or workload.counts == "later")


def _verify(workload: Workload, answer: Answer) -> None:
    wanted, requests = (workload.prompt_tokens, workload.new_tokens), workload.streams * workload.turns
    if answer.lengths != [wanted] * requests:
        raise CompareError(f"It counted {sorted(set(answer.lengths))} tokens in and out, instead of {wanted}.")
    if (cached := answer.figures.get("total_cached_tokens", 0)) > requests:  # A first token may repeat by chance.
        raise CompareError(f"It found {cached} prompt tokens in a cache.")


def _tokens_per_second(workload: Workload, answer: Answer) -> float:
    if workload.counts == "later":
        return 1000 / answer.figures["median_tpot_ms"]
    prompt, new = map(sum, zip(*answer.lengths, strict=True))
    return {"prompt": prompt, "new": new, "total": prompt + new}[workload.counts] / answer.figures["duration"]


def _same_starts(texts: list[str], others: list[str]) -> float:
    """The share of replies that start alike. Rounding parts a few; other weights would part nearly all."""
    alike = (one[:2] == other[:2] for one, other in zip(texts, others, strict=True))
    return sum(alike) / len(texts)


@contextlib.contextmanager
def _blaming(contender: Contender, log: Path) -> Iterator[None]:
    try:
        yield
    except (CompareError, OSError) as error:
        lines = log.read_text(errors="replace").splitlines()[-8:] if log.exists() else []
        raise CompareError("\n    ".join([f"{contender.name}: {error}", *lines])) from None
