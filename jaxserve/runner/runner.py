"""Launches the programs that a plan needs, and holds the state that lives on the device between steps."""

from collections.abc import Callable, Mapping

import jax
import numpy as np

from jaxserve.engine.guide import Constraint
from jaxserve.engine.plan import Admission, Capacity, Plan, Result, Scores
from jaxserve.models.base import CausalLM
from jaxserve.runner.forward import Forwarded
from jaxserve.runner.placement import zeros
from jaxserve.runner.programs import Programs
from jaxserve.runner.shapes import SCORING_ROWS
from jaxserve.runner.upload import SETTINGS, UploadLayout, settings_record


class _CompileCounter:
    """Counts every XLA compilation in the process, so that a stray eager operation shows too."""

    def __init__(self) -> None:
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._on_event)

    def _on_event(self, event: str, duration_secs: float, **_: str | int) -> None:
        self.count += event == "/jax/core/compile/backend_compile_duration"


_compiles = _CompileCounter()


class DeviceRunner:
    def __init__(self, model: CausalLM, capacity: Capacity, programs: Programs) -> None:
        self._weights = jax.tree.leaves(model)
        self.vocab_size = model.vocab_size
        self._capacity = capacity
        self._programs = programs
        self.cache = zeros(programs.forward.cache)
        self._sampler = zeros(programs.sampler)
        self._settings = np.zeros(capacity.max_num_seqs, SETTINGS)  # by slot
        self._forwarded: Forwarded | None = None
        jax.block_until_ready((self.cache, self._sampler))  # Running out of memory belongs to start-up.
        self._compiles_at_start = _compiles.count

    @property
    def compilations(self) -> int:
        return _compiles.count - self._compiles_at_start

    def forward(self, plan: Plan) -> None:
        for admission in plan.admissions:
            self._admit(admission)
        size = self._programs.token_ladder.fit(len(plan.tokens))
        packed = UploadLayout.of(size, self._capacity).pack(plan, self._settings[plan.slots])
        self.cache, self._forwarded = self._programs.forward(
            size, self.cache, self._weights, self._sampler.last_tokens, packed
        )

    def sample(self, plan: Plan, constraints: Mapping[int, Constraint]) -> Callable[[], Result]:
        assert self._forwarded is not None
        forwarded, self._forwarded = self._forwarded, None
        programs, asked = self._programs, self._settings[plan.slots[plan.samples]]
        size = programs.row_ladder.fit(len(plan.slots))
        raw, rows, positions = programs.head[size](
            self._weights, forwarded.last_hidden, forwarded.rows, forwarded.positions
        )
        logits = raw
        if any(constraint.allowed is not None for constraint in constraints.values()):
            logits = programs.forbid[size](logits, self._outside_grammars(constraints, size))
        reported = logits
        if asked["adjusts"].any() or any(each.banned or each.forced is not None for each in constraints.values()):
            logits = programs.adjust[size](logits, rows, self._sampler, *self._banned_and_forced(constraints, size))
        if asked["top_k"].any():
            logits = programs.keep_top_k[size](logits, rows)
        if (asked["top_p"] < 1).any():
            logits = programs.keep_top_p[size](logits, rows)
        if asked["temperature"].any():
            logits = programs.add_noise[size](logits, rows, positions)
        self._sampler, (tokens, chosen) = programs.choose[size](self._sampler, raw, logits, rows)
        scores = programs.score[size](reported, tokens) if asked["scores"].any() else None
        prompt_scores = self._score_prompts(forwarded, plan.to_score)
        for array in jax.tree.leaves((chosen, scores, prompt_scores)):
            array.copy_to_host_async()  # Now, or the copy would queue behind the next forward pass.

        def wait() -> Result:
            tokens, faults = np.asarray(chosen)
            return Result(
                tokens,
                faults,
                Scores(*map(np.asarray, scores)) if scores else None,
                Scores(*map(np.concatenate, zip(*jax.device_get(prompt_scores), strict=True)))
                if prompt_scores
                else None,
            )

        return wait

    def _admit(self, admission: Admission) -> None:
        slot, sampling = admission.slot, admission.sampling
        self._settings[slot] = settings_record(sampling, admission.seed)
        if not self._settings[slot]["adjusts"]:
            return
        seen = 2 * np.bincount(np.array(admission.output, np.int64), minlength=self.vocab_size).astype(np.int32)
        seen[np.array(admission.prompt)] |= 1
        bias = np.zeros(self.vocab_size, np.float32)
        if sampling.allowed_token_ids is not None:
            bias[:] = -np.inf
            bias[list(sampling.allowed_token_ids)] = 0
        bias[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        self._sampler, _ = self._programs.install[1](self._sampler, np.int32(slot), seen, bias)

    def _outside_grammars(self, constraints: Mapping[int, Constraint], rows: int) -> np.ndarray:
        forbidden = np.zeros((rows, -(-self.vocab_size // 8)), np.uint8)
        for row, constraint in constraints.items():
            if constraint.allowed is not None:
                forbidden[row] = ~constraint.allowed[: forbidden.shape[1]]
        return forbidden

    def _banned_and_forced(self, constraints: Mapping[int, Constraint], rows: int) -> tuple[np.ndarray, np.ndarray]:
        banned, forced = np.zeros((rows, -(-self.vocab_size // 8)), np.uint8), np.full(rows, -1, np.int32)
        for row, constraint in constraints.items():
            for token in constraint.banned:
                banned[row, token >> 3] |= 1 << (token & 7)
            if constraint.forced is not None:
                forced[row] = constraint.forced
        return banned, forced

    def _score_prompts(self, forwarded: Forwarded, to_score: np.ndarray) -> list[tuple[jax.Array, ...]]:
        """Only the requested logprobs leave the device, and never a position's logits."""
        programs, scores = self._programs, []
        for start in range(0, len(to_score), SCORING_ROWS):
            indices, targets = np.resize(to_score[start : start + SCORING_ROWS], (SCORING_ROWS, 2)).T
            hidden = programs.pick_for_scoring[len(forwarded.hidden)](forwarded.hidden, indices)
            raw, *_ = programs.head[SCORING_ROWS](self._weights, hidden, forwarded.rows, forwarded.positions)
            scores.append(programs.score[SCORING_ROWS](raw, targets))
        return scores
