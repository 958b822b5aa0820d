"""The grammar of a whole output: any thought, then calls or an answer in the caller's format."""

from collections.abc import Callable, Collection, Iterable, Mapping

from halfbyte.engine import grammar
from halfbyte.engine.messages import Grammar
from halfbyte.errors import RequestError
from halfbyte.sampling import Sampling
from halfbyte.text import harmony
from halfbyte.text.chat.conversation import EncodedPrompt
from halfbyte.text.reasoning import Start
from halfbyte.text.tools.grammar import calls_grammar, text_or_calls_grammar
from halfbyte.text.tools.syntax import ToolUse


def output_grammar(
    prompt: EncodedPrompt,
    sampling: Sampling,
    answer: Grammar | None,
    check: Callable[[str], Grammar],
    stops: Collection[int],
) -> Grammar | None:
    """Returns the grammar for a prompt's output, given `answer`, the one that `sampling` asks for.

    `check` makes a grammar of the Lark for tool calls. A caller's grammar that spells a thought's
    or a call's markers has provided for it, so none is added. `stops` are the special tokens
    at which the caller ends the output.
    """
    use, thinking = prompt.tool_use, prompt.thinking
    if use and use.choice.forced and answer:
        raise RequestError(
            "tool_choice forces a call, so the output can't also have a format of its own; give "
            "only one of the two."
        )
    if prompt.channels:
        return _in_channels(prompt.channels, use, sampling, answer, check, stops)
    if thinking and _spells(sampling, thinking.markers, thinking.tokens):
        return answer
    whole = answer
    if use and use.choice.allowed:
        whole = _with_calls(use, sampling, answer, check, stops)
    if not (whole and thinking) or thinking.start in (Start.AFTER, Start.REFUSED):
        return whole
    opening, closing = (thinking.tokens.get(marker, marker) for marker in thinking.markers)
    return grammar.after_thought(whole, None if thinking.is_open else opening, closing)


def _in_channels(
    channels: harmony.Channels,
    use: ToolUse | None,
    sampling: Sampling,
    answer: Grammar | None,
    check: Callable[[str], Grammar],
    stops: Collection[int],
) -> Grammar | None:
    if channels.in_answer or _spells(sampling, harmony.MARKERS, channels.tokens):
        return answer
    final = answer and grammar.within(harmony.before_answer(channels), answer)
    if not (use and use.choice.allowed):
        return final
    if final or use.choice.forced:
        return grammar.either(check(harmony.call_grammar(channels, use.choice)), final or ())
    is_strict = any(tool.strict for tool in use.choice.allowed)
    return check(harmony.answer_or_call_grammar(channels, use.choice, stops)) if is_strict else None


def _with_calls(
    use: ToolUse,
    sampling: Sampling,
    answer: Grammar | None,
    check: Callable[[str], Grammar],
    stops: Collection[int],
) -> Grammar | None:
    if use.choice.forced:
        return check(calls_grammar(use))
    if answer is None:
        is_strict = any(tool.strict for tool in use.choice.allowed)
        return check(text_or_calls_grammar(use, stops)) if is_strict else None
    markers = (*use.syntax.openings[:1], *['"name"'] * use.syntax.is_bare)
    if _spells(sampling, markers, use.tokens):
        return answer
    return grammar.either(check(calls_grammar(use)), answer)


def _spells(sampling: Sampling, markers: Iterable[str], tokens: Mapping[str, int]) -> bool:
    """Says whether a caller's regex, choices or grammar name a marker, in letters or by its id."""
    sources = (sampling.regex or "", sampling.grammar or "", *(sampling.choice or ()))
    text = "\n".join(sources).replace("\\", "")
    return any(name in text for name in (*markers, *(f"<[{token}]>" for token in tokens.values())))
