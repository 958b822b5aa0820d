"""Under its real template, Qwen3.5 rereads little of a chat, although thoughts come and go."""

from itertools import takewhile
from operator import eq

import pytest

from halfbyte import LLM, Sampling
from halfbyte.frontend.request import Request
from halfbyte.llm import request_path
from halfbyte.text.chat.conversation import Conversation
from tests.support.qwen3_5 import write_qwen3_5
from tests.support.syntaxes import QWEN, TAGS
from tests.support.text import (
    WEATHER,
    add_tokens,
    assistant,
    real_template,
    system,
    tool_round,
    user,
)

THOUGHT = {"reasoning_content": "Let me see. " * 8}
REREAD = 48


@pytest.mark.parametrize("thought", [THOUGHT, {}], ids=["sent back", "left out"])
def test_in_turns_and_in_an_agents_steps(tmp_path, thought):
    folder = write_qwen3_5(tmp_path, vocab_size=544, max_position_embeddings=8192)
    add_tokens(folder, *TAGS[QWEN], special=False)
    (folder / "chat_template.jinja").write_text(real_template(QWEN))
    messages, last = [system("Be brief."), user("Hi")], ()

    def reread(*more):
        """Counts the tokens that are read although the last prompt began with them too."""
        nonlocal last
        messages.extend(more)
        request = Request([Conversation(messages, [WEATHER])], Sampling(max_tokens=1))
        [choice] = (generation := frontend.prepare(request)).choices
        list(local.run([generation]))
        shared, last = sum(takewhile(bool, map(eq, last, choice.prompt_ids))), choice.prompt_ids
        return shared - choice.prefill.cached_tokens

    with LLM(folder, threads=1, max_num_seqs=1, draft="off") as llm:
        frontend, local = request_path(llm)
        local.engine._caches.states.pool.max_cached = 4  # as few as a real model may have room for
        reread()
        assert reread(assistant("Hello") | thought, user("And the weather?")) < REREAD
        for step in range(6):
            call, result = tool_round(f"call_{step}")
            assert reread(call | thought, result) < REREAD
        assert reread(assistant("Sunny") | thought, user("Thanks")) < REREAD
