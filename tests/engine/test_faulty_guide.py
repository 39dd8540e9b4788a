import pytest

from jaxserve.engine.guide import Constraint
from jaxserve.engine.request import Request, Sampling
from tests.support.token_runner import END, alone, make_engine


class Faulty:
    def __init__(self, broken):
        setattr(self, broken, lambda *_: int("".join(["pri", "vate"])))

    def constraint(self):
        return Constraint()

    def advance(self, token):
        pass

    def fork(self):
        return self


@pytest.mark.parametrize("broken", ["constraint", "advance", "fork"])
def test_a_guide_that_raises_fails_its_own_request_and_no_other(broken, log):
    engine, updates = make_engine(drafts=1), []
    sampling = Sampling(20, seed=0, end_ids=frozenset([END]))
    guided, neighbour = (Request(number, [1, 2, 3], sampling) for number in range(2))
    engine.add(guided, Faulty(broken))
    engine.add(neighbour)
    while engine.busy:
        updates += engine.step()
    assert [(update.request_id, "ValueError" in update.error) for update in updates if update.error] == [(0, True)]
    tokens = [token for update in updates if update.request_id == 1 for token in update.token_ids]
    assert tokens == alone(neighbour, engine.scheduler.capacity)
    assert (log.text.count("Traceback"), "'private'" in log.text) == (1, False)
