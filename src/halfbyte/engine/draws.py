"""What a step asks the sampler for, in the order that `Work` gives, and whose each result is."""

from collections.abc import Callable
from concurrent.futures import wait
from itertools import islice

from halfbyte.backends.sampling import Draw, Drawn
from halfbyte.engine.sequence import Sequence
from halfbyte.engine.step import Work

_UNWANTED = Draw()  # for a row whose token nobody will read

Results = dict[Sequence, list[Drawn]]


def drop_late_masks(work: Work, seconds: float) -> None:
    """Waits this long for grammars' masks. A run whose next one is late leaves the work."""
    matchers = {one: one.matcher for one in work.drawing if one.matcher and not one.ended}
    if not matchers:
        return
    wait([m.look_ahead(work.drafts.get(one, [])) for one, m in matchers.items()], seconds)
    for sequence, matcher in matchers.items():
        if not matcher.next.done():
            matcher.slow = True
            del work.ends[sequence]


def draws_for(work: Work, fail: Callable[[int, Exception], None]) -> list[Draw]:
    """Returns a draw for each wanted row. `fail` ends a request for which none can be made."""
    draws = []
    for sequence in work.drawing:
        try:
            if sequence.ended or sequence not in work.ends:
                draws.append(_UNWANTED)
            else:
                draws.append(sequence.next_draw())
        except Exception as error:
            fail(sequence.request.id, error)
            draws.append(_UNWANTED)
    for sequence, draft in work.drafts.items():
        wanted = not sequence.ended and sequence in work.ends
        own = sequence.draws_after(draft) if wanted else []
        work.checked[sequence] = len(own)
        draws += own + [_UNWANTED] * (len(draft) - len(own))
    for sequence, positions in work.scoring:
        draws += sequence.score_draws(positions)
    return draws


def sort_results(work: Work, results: list[Drawn]) -> tuple[Results, Results]:
    """Returns what was drawn after each draft's tokens, and the scores of each prompt."""
    rest = iter(results[len(work.drawing) :])
    checks = {
        one: [*islice(rest, len(draft))][: work.checked[one]] for one, draft in work.drafts.items()
    }
    return checks, {one: [*islice(rest, len(positions))] for one, positions in work.scoring}
